"""Reads an export with the tools that users have, and prints what they find as JSON.

usage: validate.py hta FOLDER | perfetto FILE
"""

import contextlib
import gzip
import json
import os
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any


def hta(folder: str) -> dict[str, Any]:
    """Holistic Trace Analysis's kernel breakdown of a job's files."""
    # Otherwise it rounds each start and end to whole microseconds, and a replay moves them by a fraction of one.
    os.environ["HTA_DISABLE_NS_ROUNDING"] = "1"
    from hta.trace_analysis import TraceAnalysis

    analysis = TraceAnalysis(trace_dir=folder)
    types, kernels = analysis.get_gpu_kernel_breakdown(visualize=False, duration_ratio=1.0, num_kernels=1000)
    ranks = sorted(analysis.t.traces)
    return {
        "ranks": ranks,
        "types": dict(zip(types["kernel_type"], map(float, types["sum"]))),
        "kernels": {
            f"{row['kernel_type']} {row['name']}": float(row["sum (us)"]) for _, row in kernels.iterrows()
        },
        "launches": len(analysis.get_cuda_kernel_launch_stats(ranks=ranks[:1], visualize=False)[ranks[0]]),
    }


def perfetto(path: str) -> dict[str, Any]:
    """Slices, instants and counter samples, as Perfetto's own message definitions read them."""
    from perfetto.protos.perfetto.trace import perfetto_trace_pb2 as protos

    data = Path(path).read_bytes()
    trace = protos.Trace.FromString(gzip.decompress(data) if path.endswith(".gz") else data)
    size = trace.ByteSize()
    trace.DiscardUnknownFields()
    assert trace.ByteSize() == size, "a field is not in Perfetto's definitions"

    names: dict[int, str] = {}
    categories: dict[int, str] = {}
    tracks: dict[int, list[str]] = {0: []}
    events = []
    for packet in trace.packet:
        names.update((entry.iid, entry.name) for entry in packet.interned_data.event_names)
        categories.update((entry.iid, entry.name) for entry in packet.interned_data.event_categories)
        if packet.HasField("track_descriptor"):
            track = packet.track_descriptor
            assert track.uuid not in tracks
            tracks[track.uuid] = tracks[track.parent_uuid] + [track.name] * bool(track.name)
        if packet.HasField("track_event"):
            event = packet.track_event
            found = {
                "name": names[event.name_iid] if event.name_iid else None,
                "category": "".join(categories[iid] for iid in event.category_iids),
                "track": "/".join(tracks[event.track_uuid]),
                "start": packet.timestamp,
                "flows": list(event.flow_ids),
                "value": event.double_counter_value,
            }
            events.append((event, found))

    result: dict[str, Any] = {"slices": [], "instants": [], "counters": []}
    stacks: dict[int, list[dict[str, Any]]] = defaultdict(list)
    # Perfetto sorts by time, and pairs each end with the latest open beginning on its track.
    for event, found in sorted(events, key=lambda pair: pair[1]["start"]):
        stack = stacks[event.track_uuid]
        if event.type == event.TYPE_SLICE_BEGIN:
            stack.append(found)
        elif event.type == event.TYPE_SLICE_END:
            begun = stack.pop()
            result["slices"].append(begun | {"duration": found["start"] - begun["start"]})
        else:
            result["instants" if event.type == event.TYPE_INSTANT else "counters"].append(found)
    assert not any(stacks.values()), "a slice never ends"
    return result


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        output = {"hta": hta, "perfetto": perfetto}[sys.argv[1]](sys.argv[2])
    json.dump(output, sys.stdout)
