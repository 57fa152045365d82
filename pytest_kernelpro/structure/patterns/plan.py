"""Which patterns are looked for in a traced call, and in which order."""

from collections.abc import Collection

from torch.fx import Graph

from pytest_kernelpro.structure.patterns.algebra import SummedLinear
from pytest_kernelpro.structure.patterns.attention import Attention
from pytest_kernelpro.structure.patterns.convolution import ChannelWindow, Convolution
from pytest_kernelpro.structure.patterns.division import Finder, divide
from pytest_kernelpro.structure.patterns.division import Plan as Plan
from pytest_kernelpro.structure.patterns.losses import CrossEntropy
from pytest_kernelpro.structure.patterns.product import Product
from pytest_kernelpro.structure.patterns.rotary import Rotary
from pytest_kernelpro.structure.patterns.rows import Rows
from pytest_kernelpro.structure.patterns.scatter import Scatter
from pytest_kernelpro.structure.patterns.shared_input import SharedInput
from pytest_kernelpro.structure.patterns.top_k import TopK, deciding_an_order
from pytest_kernelpro.structure.patterns.training import differentiable

# Those that gain the most from their neighbours choose first.
_FINDERS: tuple[Finder, ...] = (
    SummedLinear.around,
    CrossEntropy.around,
    Attention.around,
    Rotary.around,
    Convolution.around,
    ChannelWindow.around,
    TopK.around,
    Scatter.around,
    Rows.around_a_reduction,
    Product.around,
    SharedInput.around,
    Rows.around,
)


def plan(graph: Graph, left_to_libraries: Collection[str] = ()) -> Plan:
    """No region is made around the named nodes, so the operators next to them join other regions."""
    return divide(graph, _FINDERS, left_to_libraries, differentiable, deciding_an_order(graph))
