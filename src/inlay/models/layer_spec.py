"""One layer of a decoder: its settings, and the blocks that it is made of."""

from dataclasses import dataclass

from inlay.models import interface
from inlay.models.blocks.block import Block, Norm, Parameter
from inlay.models.blocks.storage import FLOAT_STATES, StateStorage
from inlay.models.layer_settings import LayerSettings
from inlay.models.states import StateSpec


@dataclass(frozen=True, kw_only=True)
class LayerSpec(LayerSettings):
    """Only the first block, the `mixer`, may look at other tokens. Each later one takes every token by itself."""

    blocks: tuple[Block, ...]

    def __post_init__(self) -> None:
        for block in self.blocks[1:]:
            if block.attends or block.states(self, FLOAT_STATES):
                raise ValueError(f'the block "{block.name}" looks at other tokens, so it must be its layer\'s first')
        if self.mixer.attends and self.has_fixed_size_states:
            raise ValueError(f'the block "{self.mixer.name}" attends, so its states must be caches')

    @property
    def mixer(self) -> Block:
        return self.blocks[0]

    def states(self, storage: StateStorage = FLOAT_STATES) -> tuple[StateSpec, ...]:
        return self.mixer.states(self, storage)

    @property
    def has_fixed_size_states(self) -> bool:
        """Whether the layer has a window or a recurrent state, and so a graph only for a fixed number of tokens."""
        return any(state.has_fixed_size for state in self.states())

    @property
    def token_row_size(self) -> int:
        """The width of the layer's table on the host, or 0 if it has none."""
        return max(block.token_row_size for block in self.blocks)

    def kept_stream(self, block: Block) -> str | None:
        """The name of the scaled stream to which this block's result is added, if it is scaled there."""
        if self.scales_stream and block is self.blocks[-1]:
            return self.tensor("kept")
        return None

    def modules(self) -> dict[str, tuple[str, ...]]:
        """Each linear module of a checkpoint's layer, and the projections that lie one below the other in it."""
        modules = {}
        for block in self.blocks:
            modules.update(block.modules())
        return modules

    def norms(self) -> dict[str, Norm]:
        """Each norm, by its module in a checkpoint's layer."""
        norms = {}
        for block in self.blocks:
            norms.update(block.norms(self))
        return norms

    def parameters(self) -> dict[str, Parameter]:
        """Each other weight, by its tensor in a checkpoint's layer."""
        parameters = {}
        for block in self.blocks:
            parameters.update(block.parameters(self))
        return parameters

    def projection_shapes(self) -> dict[str, tuple[int, int]]:
        """[outputs, inputs] of each projection, and of the one that a norm after a block may become."""
        shapes = {}
        for block in self.blocks:
            shapes.update(block.projection_shapes(self))
        for block in self.blocks:
            if block.post_norm_module:
                shapes[block.post] = (self.hidden_size, self.hidden_size)
        return shapes

    @property
    def weight_count(self) -> int:
        """How many weights the layer's matrices have."""
        return sum(outputs * inputs for outputs, inputs in self.projection_shapes().values())

    def stream_tensors(self) -> list[str]:
        """The names of the residual stream after each block."""
        names = [self.tensor(f"after_{block.name}") for block in self.blocks[:-1]]
        names.append(interface.stream(self.index + 1))
        return names

    def branch_tensor(self, block: Block) -> str:
        """The name of what a block adds to the stream, in a graph whose norms have no scales."""
        if block.post_norm_module:
            return self.tensor(block.post)
        return self.result(block.writer)
