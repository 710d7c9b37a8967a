"""`feedline inspect`"""

import math
from pathlib import Path
from typing import Annotated, Any

import typer

from feedline.cli.common import AsJson, DatasetOrConfig, Overrides, config_of, names_config, report
from feedline.errors import ConfigError, warn
from feedline.utils.formatting import byte_size, counted, join_lines, table

_PREVIEW_ROWS = 4
_SHOWN_ABOVE = ("steps", "padding", "left_out", "balance", "shard_groups", "augment")


def inspect(
    target: DatasetOrConfig,
    preview: Annotated[Path | None, typer.Option(metavar="OUT.png", help="Draw what the model will get.")] = None,
    split: Annotated[str | None, typer.Option(help="The split to draw. Default: train.")] = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Describe a dataset and its batches.

    Given a config, it adds each split's steps and padding.
    """
    from feedline.cli.inspect_fields import describe_fields
    from feedline.config.splits import TRAIN, VALIDATION
    from feedline.dataset import open_store
    from feedline.kind import kind_of
    from feedline.pipeline import make_collator
    from feedline.plan.plan import Rank

    config = config_of(target, overrides)
    store = open_store(config)
    manifest = store.manifest
    kind = kind_of(store)
    facts: dict[str, Any] = {
        "dataset": str(store.folder),
        "kind": manifest.kind,
        "format": manifest.format,
        "format_version": manifest.format_version,
        "examples": len(store.index),
        "splits": manifest.splits,
        "shards": len(manifest.shards),
        "bytes": sum(shard.bytes for shard in manifest.shards),
        "rejected": manifest.rejected,
        "notes": manifest.notes,
        "unread": [group.model_dump() for group in manifest.unread],
        manifest.kind: kind.describe(store),
        "fields": describe_fields(store),
    }
    if names_config(target) or overrides:
        splits = dict.fromkeys([*([TRAIN, VALIDATION] if config.pipeline.fold else []), *manifest.splits])
        facts["plans"] = {}
        for name in splits:
            try:
                facts["plans"][name] = make_collator(store, config, name, Rank()).describe()
            except ConfigError as error:
                if name == TRAIN or TRAIN not in splits:
                    raise
                # Such as a test split with no labels, which is no obstacle to training.
                warn(f"this config cannot serve {name}: {error}")
    if preview:
        from feedline.builder import DatasetBuilder
        from feedline.utils.preview import save_preview

        small = config.model_dump(mode="json")
        small["pipeline"] |= {
            "batch": {"size": _PREVIEW_ROWS, "buckets": config.pipeline.batch.buckets},
            "shard_groups": None,  # So few rows may not suit them.
            "prefetch": 1,
            "threads": 1,
            "fields": [],  # A class called `label` is no label map.
            "channels": "last",
            "transforms": [],  # What they return may have no picture.
        }
        with DatasetBuilder(small).pipeline(split or next(iter(manifest.splits)), world_size=1) as pipeline:
            batch = next(iter(pipeline))
        save_preview([kind.preview(store, batch, slot) for slot in range(int(batch["global_weight"]))], preview)
        facts["preview"] = str(preview)
    report(facts, _as_text(facts), as_json)


def _as_text(facts: dict[str, Any]) -> str:
    from feedline.cli.inspect_fields import field_as_text
    from feedline.store.manifest import UnreadGroup

    details = {
        "splits": ", ".join(f"{split} {count:,}" for split, count in facts["splits"].items()),
        "shards": f"{facts['shards']:,} {facts['format']}, {byte_size(facts['bytes'])}",
        "rejected": f"{facts['rejected']:,}",
        **{name.replace("_", " "): _show(value) for name, value in facts[facts["kind"]].items()},
    }
    lines = [f"{facts['dataset']}: {counted(facts['examples'], 'example')} of {facts['kind']}"]
    lines += [f"  {name:<18}{value}" for name, value in details.items()]
    lines += [f"  {'field ' + name:<17} {field_as_text(field)}" for name, field in facts["fields"].items()]
    lines += [f"  {note}: {count:,}" for note, count in facts["notes"].items()]
    lines += [f"  {UnreadGroup(**group)}" for group in facts["unread"]]
    for split, plan in facts.get("plans", {}).items():
        lines += ["", f"{split}: {counted(plan['steps'], 'step')} an epoch, {plan['padding']:.1%} padding"]
        lines += [f"left out, {cause}: {count:,}" for cause, count in plan.get("left_out", {}).items()]
        if balance := plan.get("balance"):
            lines.append(f"balanced: {len(balance):,} classes of about {max(balance.values()):,} in each epoch")
        if dealt := plan.get("shard_groups"):
            shared = f", {dealt['shared_shards']:,} of them shared between groups" if dealt["shared_shards"] else ""
            lines.append(f"shard groups: {dealt['groups']:,}, from {counted(dealt['shards'], 'shard')}{shared}")
        if "buckets" in plan:
            lines += [f"examples from each dataset: {', '.join(map(str, plan['mix']))}"] if "mix" in plan else []
            rows = [(number, *bucket.values()) for number, bucket in enumerate(plan["buckets"])]
            lines.append(table(("bucket", *plan["buckets"][0]), rows))
        else:
            lines += [f"  {name:<18}{value}" for name, value in plan.items() if name not in _SHOWN_ABOVE]
        if steps := plan.get("augment"):  # As YAML that a config can take in place of a preset.
            lines += ["  augment:", *(f"    - {_as_yaml(step)}" for step in steps)]
    if "preview" in facts:
        lines += ["", f"The preview is {facts['preview']}."]
    return join_lines(lines)


def _as_yaml(step: dict[str, Any]) -> str:
    import yaml

    ((name, settings),) = step.items()
    return f"{name}: {yaml.safe_dump(settings, default_flow_style=True, sort_keys=False, width=math.inf).strip()}"


def _show(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.2f}"
    return repr(value) if isinstance(value, str) and not value.isalnum() else str(value)
