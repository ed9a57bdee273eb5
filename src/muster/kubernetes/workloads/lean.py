"""Decodes pods and workloads for keeping, without the long annotations of other programs.

Those can take 256 KiB in each. Nothing may write such an object's annotations back whole.
"""

import msgspec

from muster.formats.kubernetes.objects import Metadata, Pod
from muster.formats.kubernetes.options import PREFIX
from muster.kubernetes.workloads.kind import KubeKind, KubeWorkload
from muster.kubernetes.workloads.pods import decode_pod

_KEPT_CHARACTERS = 512  # Of others' annotations, Muster reads only names and numbers.


def lean_pod(raw: bytes | msgspec.Raw) -> Pod:
    pod = decode_pod(raw)
    _shorten(pod.metadata)
    return pod


def lean_workload(kind: KubeKind, raw: bytes | msgspec.Raw) -> KubeWorkload:
    workload = kind.decode(raw)
    _shorten(workload.metadata)
    for group in workload.templates:
        if group.template.metadata:
            _shorten(group.template.metadata)
    return workload


def _shorten(metadata: Metadata) -> None:
    for key, value in metadata.annotations.items():
        if len(value) > _KEPT_CHARACTERS and PREFIX not in key:
            metadata.annotations[key] = ""
