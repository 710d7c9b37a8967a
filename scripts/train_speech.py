"""Train the CTC speech RNN on a feedline config, and report CER and WER on every split but train."""

import argparse
import json
from pathlib import Path
from typing import Any

from training_options import add_config_options, make_folder, positive, start_keras

import feedline


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add_config_options(parser)
    parser.add_argument("--epochs", type=positive, default=30, help="passes over the train split")
    parser.add_argument("--cell", choices=("gru", "lstm"), default="gru", help="the recurrent layer")
    parser.add_argument("--units", type=positive, default=256, help="width of each direction")
    parser.add_argument("--depth", type=positive, default=3, help="recurrent layers")
    parser.add_argument("--bidirectional", action=argparse.BooleanOptionalAction, default=True, help="read both ways")
    parser.add_argument("--dropout", type=float, default=0.1, help="after each recurrent layer")
    parser.add_argument("--learning-rate", type=float, default=1e-3, help="at the start; it falls along a cosine")
    parser.add_argument("--accumulate", type=positive, default=1, help="batches in each update of the weights")
    parser.add_argument("--seed", type=int, default=0, help="for the weights; the data has pipeline.seed")
    parser.add_argument("--out", type=Path, help="a folder for the model; a run that was stopped goes on from it")
    parser.add_argument("--save-every", type=positive, default=1000, help="steps between checkpoints, with --out")
    return parser.parse_args()


def train(builder: feedline.DatasetBuilder, pipeline: feedline.Pipeline, arguments: argparse.Namespace) -> Any:
    import keras

    from feedline.callbacks import Checkpoint, InputMeters
    from feedline.models import SpeechRNN

    keras.utils.set_random_seed(arguments.seed)
    model = SpeechRNN(
        len(builder.vocabulary()),
        blank_id=builder.vocabulary().blank_id,
        cell=arguments.cell,
        units=arguments.units,
        depth=arguments.depth,
        bidirectional=arguments.bidirectional,
        dropout=arguments.dropout,
        stride=builder.config["pipeline"]["ctc_stride"],
    )
    with pipeline:
        updates = max(arguments.epochs * len(pipeline) // arguments.accumulate, 1)
        optimizer = keras.optimizers.Adam(
            keras.optimizers.schedules.CosineDecay(arguments.learning_rate, updates, alpha=0.02),
            global_clipnorm=5.0,
            gradient_accumulation_steps=arguments.accumulate if arguments.accumulate > 1 else None,
        )
        model.compile(optimizer)
        callbacks = [InputMeters(pipeline)]
        if arguments.out:
            pipeline.record(arguments.out)
            callbacks.append(Checkpoint(arguments.out / "checkpoint", pipeline, every=arguments.save_every))
        model.fit(pipeline.as_keras(), epochs=arguments.epochs, callbacks=callbacks, verbose=2)
    print(f"\n{pipeline.stats()}\n")
    return model


def main(arguments: argparse.Namespace) -> None:
    builder = feedline.DatasetBuilder(arguments.config, overrides=arguments.set)
    if builder.config["pipeline"]["output"] != "features":
        raise feedline.ConfigError(f"{arguments.config}: this model takes features; remove `pipeline.output`")
    dataset = builder.prepare()
    vocabulary = builder.vocabulary()
    if arguments.out:
        make_folder(arguments.out)

    pipeline = builder.pipeline("train", world_size=1)  # One process trains on everything, whatever launched it.
    with start_keras(builder, pipeline):
        from feedline.models import score

        model = train(builder, pipeline, arguments)
        if arguments.out:
            model.save(arguments.out / "model.keras")
            frontend = {"features": builder.feature_extractor().to_dict(), "vocabulary": vocabulary.to_dict()}
            (arguments.out / "frontend.json").write_text(json.dumps(frontend))
        for split in dataset.splits:
            if split != "train":
                with builder.pipeline(split, world_size=1) as batches:
                    rates = score(model, batches, dataset, vocabulary)
                print(f"{split}: CER {rates.cer:.2%}, WER {rates.wer:.2%} on {rates.examples:,} examples")


if __name__ == "__main__":
    with feedline.plain_errors():
        main(parse_arguments())
