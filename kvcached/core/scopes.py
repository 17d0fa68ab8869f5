"""The scopes in use, each kept once however many blocks it has."""

from collections import Counter
from collections.abc import Iterator

from kvcached.address import Scope, with_salt


def needs_ancestors(scope: Scope) -> bool:
    """False for a sliding window's blocks or recurrent states, which are of use on their own."""
    return scope.fields.get("needs") != "none"


class UnsaltedScopes:
    """For each model, its scopes with the salt left out. They are few, however many salts exist."""

    def __init__(self) -> None:
        self._by_model: dict[str, Counter[Scope]] = {}

    def of(self, model: str) -> list[Scope]:
        return list(self._by_model.get(model, ()))

    def count(self, scope: Scope, change: int) -> None:
        """A scope has come (1) or gone (-1)."""
        counts, unsalted = self._by_model.setdefault(scope.model, Counter()), with_salt(scope, None)
        counts[unsalted] += change
        if not counts[unsalted]:
            del counts[unsalted]
        if not counts:
            del self._by_model[scope.model]


class ScopeTable:
    """Numbers the scopes of stored blocks, and counts their blocks."""

    def __init__(self) -> None:
        self._numbers: dict[bytes, int] = {}
        self._scopes: dict[int, Scope] = {}
        self._blocks: dict[int, int] = {}
        self._unused: list[int] = []
        self._ranks: Counter[int] = Counter()
        self.blocks_by_model: dict[str, int] = {}
        self.families: dict[int, int] = {}
        """For each scope with a `rank`, a hash of its other fields."""
        self.standalone: set[int] = set()
        """The scopes whose blocks need no ancestors."""
        self.unsalted = UnsaltedScopes()

    def __getitem__(self, number: int) -> Scope:
        return self._scopes[number]

    def __iter__(self) -> Iterator[tuple[Scope, int]]:
        """Each scope and how many of its blocks RAM and SSD hold."""
        return ((scope, self._blocks[number]) for number, scope in self._scopes.items())

    def snapshot(self) -> list[Scope]:
        return list(self._scopes.values())

    def ranks(self, number: int) -> int:
        """How many scopes in use differ from this one, which has a `rank`, in nothing else."""
        return self._ranks[self.families[number]]

    def acquire(self, scope: Scope, blocks: int = 1) -> int:
        number = self._numbers.get(scope.root)
        if number is None:
            number = self._unused.pop() if self._unused else len(self._scopes)
            self._numbers[scope.root] = number
            self._scopes[number], self._blocks[number] = scope, 0
            if "rank" in scope.fields:
                others = tuple(field for field in scope.fields.items() if field[0] != "rank")
                family = self.families[number] = hash(others)
                self._ranks[family] += 1
            if not needs_ancestors(scope):
                self.standalone.add(number)
            self.unsalted.count(scope, 1)
        self._blocks[number] += blocks
        self.blocks_by_model[scope.model] = self.blocks_by_model.get(scope.model, 0) + blocks
        return number

    def release(self, number: int, blocks: int = 1) -> None:
        model = self._scopes[number].model
        self.blocks_by_model[model] -= blocks
        if not self.blocks_by_model[model]:
            del self.blocks_by_model[model]
        self._blocks[number] -= blocks
        if not self._blocks[number]:
            self.unsalted.count(self._scopes[number], -1)
            del self._numbers[self._scopes.pop(number).root], self._blocks[number]
            self._unused.append(number)
            self.standalone.discard(number)
            if (family := self.families.pop(number, None)) is not None:
                self._ranks[family] -= 1
                if not self._ranks[family]:
                    del self._ranks[family]
