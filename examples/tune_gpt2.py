"""distilgpt2 with LoRA, trained by steps on Ambrose Bierce's The Devil's Dictionary (1911, in the public domain).

It needs keras-hub, and downloads distilbert/distilgpt2. The text comes from Debian's package dict-devil.
"""

import argparse
import gzip
import math
import random
import re
from pathlib import Path

import keras
import keras_hub
import tensorflow as tf

import tftrain
from tftrain.schedules import by_update, cosine, warmup

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--text", type=Path, default="/usr/share/dictd/devil.dict.dz", help="UTF-8, plain or gzipped")
parser.add_argument("--steps", type=int, default=120)
options = parser.parse_args()
PRESET, RUN, TOKENS, BATCH, ACCUMULATE, PADDING = "hf://distilbert/distilgpt2", Path("runs/gpt2"), 64, 4, 2, -1

with (gzip.open if options.text.suffix in (".gz", ".dz") else open)(options.text, "rt", encoding="utf-8") as file:
    paragraphs = [" ".join(words) for part in re.split(r"\n\s*\n", file.read()) if len(words := part.split()) > 8]
random.Random(0).shuffle(paragraphs)
tokenizer = keras_hub.models.GPT2Tokenizer.from_preset(PRESET)
tokens = tf.data.Dataset.from_tensor_slices(tf.ragged.constant(tokenizer(paragraphs))[:, : TOKENS + 1])


def batches(texts):
    """Each batch is as long as its longest text. The loss ignores the padding, and so is a mean over real tokens."""
    pairs = texts.map(lambda ids: ({"token_ids": ids[:-1], "padding_mask": tf.ones_like(ids[:-1])}, ids[1:]))
    return pairs.padded_batch(BATCH, padding_values=({"token_ids": 0, "padding_mask": 0}, PADDING))


held_out = options.steps // 2
train, val = batches(tokens.skip(held_out).shuffle(1000, seed=0).repeat()), batches(tokens.take(held_out))
keras.utils.set_random_seed(0)
model = keras_hub.models.GPT2CausalLM.from_preset(PRESET, preprocessor=None)
model.backbone.enable_lora(rank=4)

updates = options.steps / ACCUMULATE
trainer = tftrain.Trainer(
    model,
    keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=PADDING),
    keras.optimizers.Adam(global_clipnorm=1.0),
    schedule=by_update(cosine(3e-3, updates) * warmup(updates / 10)),
    accumulate=ACCUMULATE,
    saving=tftrain.Saving(frozen_once=True),
    run_dir=RUN,
    seed=0,
)
before = trainer.evaluate(val)["loss"]
history = trainer.fit(train, val, max_steps=options.steps, val_every=max(options.steps // 4, 1))
history.plot(RUN / "curves.png")
size = sum(path.stat().st_size for path in RUN.rglob("*") if path.is_file())
print(f"Perplexity: {math.exp(before):.1f} before, {math.exp(history.validations['val_loss'][-1]):.1f} after")
print(f"Folder: {size / 1e6:.0f} MB")
