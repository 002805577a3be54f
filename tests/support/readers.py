"""Reading back what TensorBoard and W&B were given. Each gives a name's points as a list, so that repeats show."""

import json
import struct

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

_BLOCK, _HEADER, _ENDS_A_RECORD = 32768, 7, (1, 4)


def tensorboard_events(folder):
    return EventAccumulator(str(folder), size_guidance={"scalars": 0, "images": 0}).Reload()


def tensorboard_points(folder, name):
    return [(event.step, event.value) for event in tensorboard_events(folder).Scalars(name)]


def wandb_records(run_dir):
    """Of the one offline run that there is to sync. Its file is a log in LevelDB's format."""
    (path,) = run_dir.glob("wandb/offline-run-*/*.wandb")
    data, position, pieces = path.read_bytes(), _HEADER, b""
    while position + _HEADER <= len(data):
        if (room := _BLOCK - position % _BLOCK) < _HEADER:
            position += room
            continue
        _, size, kind = struct.unpack_from("<IHB", data, position)
        pieces += data[position + _HEADER : (position := position + _HEADER + size)]
        if kind in _ENDS_A_RECORD:
            yield Record.FromString(pieces)
            pieces = b""


def wandb_history(run_dir):
    for record in wandb_records(run_dir):
        if record.HasField("history"):
            row = {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
            yield record.history.step.num, row


def wandb_points(run_dir, name):
    return [(step, row[name]) for step, row in wandb_history(run_dir) if name in row]
