"""Train a speech classifier on the first of a config's `pipeline.fields`, and report its accuracy."""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
from training_options import add_config_options, make_folder, positive, start_keras

import feedline

INPUTS = ["features", "feature_lengths"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add_config_options(parser)
    parser.add_argument("--epochs", type=positive, default=30, help="passes over the train split")
    parser.add_argument("--filters", type=positive, default=96, help="width of the convolutions")
    parser.add_argument("--learning-rate", type=float, default=3e-3, help="at the start; it falls along a cosine")
    parser.add_argument("--seed", type=int, default=0, help="for the weights; the data has pipeline.seed")
    parser.add_argument("--out", type=Path, help="a folder for the model, its classes and its feature settings")
    return parser.parse_args()


def build_model(width: int, classes: int, filters: int) -> Any:
    """Dilated convolutions along time, then the maximum over each example's true frames."""
    import keras

    features = keras.Input((None, width))
    lengths = keras.Input((), dtype="int32")
    frame_numbers = keras.ops.cumsum(keras.ops.ones_like(features[:, :, :1]), axis=1)
    real = keras.ops.cast(frame_numbers <= keras.ops.cast(lengths, "float32")[:, None, None], "float32")
    hidden = features
    for dilation in (1, 2, 4, 4):
        hidden = keras.layers.Conv1D(filters, 5, padding="same", dilation_rate=dilation)(hidden)
        # Padding goes back to zero, so that a prediction does not depend on the example's bucket.
        hidden = keras.layers.ReLU()(keras.layers.LayerNormalization()(hidden)) * real
    pooled = keras.layers.Dropout(0.2)(keras.layers.GlobalMaxPooling1D()(hidden))
    return keras.Model([features, lengths], keras.layers.Dense(classes)(pooled))


def accuracy(model: Any, batches: feedline.Pipeline, field: str) -> str:
    hits = []
    for batch in batches:
        predicted = model.predict_on_batch([batch[key] for key in INPUTS]).argmax(axis=1)
        hits.append((predicted == batch[field])[batch["weight"] > 0])
    correct = np.concatenate(hits)
    return f"accuracy {correct.mean():.1%} ({correct.sum():,} of {len(correct):,})"


def main(arguments: argparse.Namespace) -> None:
    builder = feedline.DatasetBuilder(arguments.config, overrides=arguments.set)
    settings = builder.config["pipeline"]
    if not settings["fields"] or settings["output"] != "features":
        raise feedline.ConfigError(
            f"{arguments.config}: `pipeline` needs `fields: [NAME]`, the field to predict, and no `output: audio`"
        )
    field = settings["fields"][0]
    dataset = builder.prepare()
    classes = builder.classes(field)
    extractor = builder.feature_extractor()
    if arguments.out:
        make_folder(arguments.out)

    pipeline = builder.pipeline("train", world_size=1)  # One process trains on everything, whatever launched it.
    with start_keras(builder, pipeline), pipeline:
        import keras

        from feedline.callbacks import InputMeters

        keras.utils.set_random_seed(arguments.seed)
        model = build_model(extractor(np.zeros(1, np.float32)).shape[1], len(classes), arguments.filters)
        rate = keras.optimizers.schedules.CosineDecay(arguments.learning_rate, arguments.epochs * len(pipeline))
        model.compile(keras.optimizers.Adam(rate), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        batches = pipeline.as_keras(x=INPUTS, y=field)
        model.fit(batches, epochs=arguments.epochs, callbacks=[InputMeters(pipeline)], verbose=2)
        print(f"\n{pipeline.stats()}\n")
        if arguments.out:
            model.save(arguments.out / "model.keras")
            (arguments.out / "classes.json").write_text(json.dumps(classes))
            (arguments.out / "features.json").write_text(json.dumps(extractor.to_dict()))
        for split in dict.fromkeys([*(["validation"] if settings["fold"] else []), *dataset.splits]):
            if split != "train":
                with builder.pipeline(split, world_size=1) as held_out:
                    print(f"{split}: {accuracy(model, held_out, field)}")


if __name__ == "__main__":
    with feedline.plain_errors():
        main(parse_arguments())
