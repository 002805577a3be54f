"""Which checkpoints are worth keeping."""

from collections.abc import Sequence

from perdure.cadence import Retention
from perdure.state.manifest import Manifest
from perdure.state.snapshot import SnapshotId


def worth_keeping(manifests: Sequence[Manifest], rule: Retention, anchor: SnapshotId | None = None) -> set[SnapshotId]:
    """The newest of each of the last steps and of each name, the first of each period, and the last up to `anchor`."""
    in_order = sorted(manifests, key=lambda manifest: manifest.id)
    by_step = sorted({manifest.id.step: manifest for manifest in in_order}.values(), key=lambda manifest: manifest.id)
    up_to_anchor = [manifest for manifest in in_order if anchor and manifest.id <= anchor]
    kept = [*by_step[-rule.last :], *newest_by_name(in_order).values(), *up_to_anchor[-1:]]
    if every := rule.every:
        periods = {}
        for manifest in reversed(by_step):
            reading = {"steps": manifest.id.step, "epochs": manifest.epoch, "seconds": manifest.time}[every.unit]
            periods[reading // every.count] = manifest
        kept += [manifest for period, manifest in periods.items() if period]
    return {manifest.id for manifest in kept}


def newest_by_name(manifests: Sequence[Manifest]) -> dict[str, Manifest]:
    return {name: manifest for manifest in sorted(manifests, key=lambda m: m.id) for name in manifest.names}
