"""How one of the lab's engines is spread over processes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Ranks:
    # Tensor parallelism within one attention group.
    tp: int = 1
    pp: int = 1
    # Attention groups, each with requests of its own.
    dp: int = 1
    # Those that share out a prompt's positions. Decode has no use for them.
    cp: int = 1

    @property
    def count(self) -> int:
        return self.tp * self.pp * self.dp * self.cp

    @property
    def is_split(self) -> bool:
        return self.count > self.tp

    def flags(self) -> list[str]:
        sizes = {"pp": self.pp, "attn-dp": self.dp, "attn-cp": self.cp}
        found = [f"--{name}-size={size}" for name, size in sizes.items() if size > 1]
        found += ["--enable-prefill-cp", "--cp-strategy=zigzag"] * (self.cp > 1)
        return [f"--tp-size={self.tp * self.dp * self.cp}", *found]
