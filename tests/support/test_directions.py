import pytest

from tftrain.support import directions

pytestmark = pytest.mark.once
NAMES = {
    "min": "loss val_loss decoder2_mae dice_loss word_error_rate crossentropy MeanSquaredError logcosh valloss",
    "max": "gloss_accuracy error_tag_accuracy val_acc top5acc val_mAP F1Score r2_score MeanIoU miou dice_coef AUC",
    None: "score decoder2_score gloss_score heatmap previous_value loss_of_dice",
}


@pytest.mark.parametrize("mode", NAMES)
def test_only_whole_words_tell_the_direction(mode):
    names = NAMES[mode].split()
    assert {name: directions.guess(name) for name in names} == dict.fromkeys(names, mode)
