"""Whether a logged value should rise or fall, as far as its name tells."""

import re

_FALLING = "loss losses error errors err entropy hinge divergence poisson cosh perplexity mae mse rmse mape msle"
_RISING = "accuracy acc auc auroc auprc precision recall iou jaccard dice f1 fbeta r2 psnr ssim map"
_WORDS = dict.fromkeys(_FALLING.split(), "min") | dict.fromkeys(_RISING.split(), "max")
# What a name is when it ends in one of these, whatever it is of: "dice_loss", "error_tag_accuracy".
_NOUNS = ("loss", "error", "accuracy", "acc", "mae", "mse", "rmse")
_WORD = re.compile(r"IoU|mAP|FBeta|[FfRr]\d|[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_TOO_SHORT = ("f1", "r2", "map", "err")  # To be recognised at the end of a longer word, such as "heatmap".


def guess(name: str) -> str | None:
    """Either "min" or "max", or None. Only whole words count: "gloss_accuracy" is no loss, and "decoder2" no R²."""
    name = re.sub(r"(?i)f1(score)?$", " f1", name.removeprefix("val_"))
    words = [word.lower() for word in _WORD.findall(re.sub(r"(?<=[A-Za-z]{2})\d+", " ", name))] or [""]
    if words[-1] in _NOUNS:
        return _WORDS[words[-1]]
    found = {"min"} if words[0] == "loss" else {_WORDS[word] for word in words if word in _WORDS}
    # Words that are written as one, such as "meaniou" or "crossentropy".
    found = found or {mode for word, mode in _WORDS.items() if word not in _TOO_SHORT and words[-1].endswith(word)}
    found = found or {mode for word, mode in _WORDS.items() if len(word) > 3 and words[-1].startswith(word)}
    return found.pop() if len(found) == 1 else None
