import pytest

from tftrain.support import directions

pytestmark = pytest.mark.once
NAMES = {
    "min": "valloss decoder2_mae dice_loss word_error_rate crossentropy MeanSquaredError logcosh val_loss_dice",
    "max": "gloss_accuracy error_tag_acc val_acc top5acc val_mAP FBetaScore r2_score MeanIoU miou dice_coef macrof1",
    None: "score decoder2_score gloss_score heatmap previous_value dice_error_gap",
}


@pytest.mark.parametrize("mode", NAMES)
def test_only_whole_words_tell_the_direction(mode):
    names = NAMES[mode].split()
    assert {name: directions.guess(name) for name in names} == dict.fromkeys(names, mode)
