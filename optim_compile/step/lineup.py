"""Decides which buckets share their launches, and builds what that needs.

On a card, each launch and each upload costs the host more than a small model's update does. So the Triton
buckets of a device run as one joint module. If that module has all of the step, it takes the totals too.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch

from optim_compile.lowerings.triton.step_totals import Links
from optim_compile.rules.rule import GRAD_SQUARE, Rule
from optim_compile.runtime.kernels import finish, load_joint
from optim_compile.runtime.launch import JointLaunch, in_turns

from .buckets import Bucket


def _can_join(bucket: Bucket) -> bool:
    """The shapes of a sparse gradient change at each step, and shards may wait for other ranks."""
    spec = bucket.spec
    return spec.backend == "triton" and not spec.is_sparse and not (spec.shards and bucket.in_stages(0))


def _links_of(rule: Rule) -> Links:
    first_total = len(rule.scalar_names) - len(rule.totals)
    return Links(
        totals=tuple(range(first_total, len(rule.scalar_names))),
        has_norm=GRAD_SQUARE in rule.totals,
        clock=len(rule.scalars) if rule.clock else None,
    )


class Lineup:
    def __init__(self, buckets: Sequence[Bucket], rule: Rule, is_alone: bool) -> None:
        """`is_alone` says that neither an eager update nor another rank takes part in the step."""
        self.is_alone = is_alone
        self.separate = [bucket for bucket in buckets if not _can_join(bucket)]
        self.joint: list[JointLaunch] = []
        self.failures: dict[Bucket, str] = {}
        by_device = defaultdict[torch.device, list[Bucket]](list)
        for bucket in filter(_can_join, buckets):
            by_device[bucket.spec.device].append(bucket)
        # If it is whole, its one joint launch also takes the totals, and decides whether to skip.
        self.is_whole = is_alone and not self.separate and len(by_device) == 1
        if rule.totals and any(bucket.spec.shards for bucket in buckets):
            self.is_whole = False
        for device, members in by_device.items():
            self._join(members, device, _links_of(rule) if self.is_whole else Links())
        for bucket in () if self.is_whole else buckets:
            for kernel in bucket.launch.kernels[0 if bucket in self.separate else 1 :]:
                if reason := finish(kernel):
                    self.failures[bucket] = reason

    def _join(self, members: list[Bucket], device: torch.device, links: Links) -> None:
        launches = [bucket.launch for bucket in members]
        parts = [
            [launch.kernels[number] for number in in_turns(launch, self.is_whole)] for launch in launches
        ]
        module = load_joint(parts, links, device)
        if isinstance(module, str):
            self.failures |= dict.fromkeys(members, module)
        else:
            self.joint.append(JointLaunch(launches, module, self.is_whole))
