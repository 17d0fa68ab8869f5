"""An eviction policy that learns when prefixes come back."""

from kvcached.policies.learned.policy import LearnedPolicy

__all__ = ["LearnedPolicy"]
