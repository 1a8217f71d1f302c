import copy
import math

import pytest
import torch

from baguan.models.calendar import CalendarEmbedding
from baguan.models.embedding import HierarchicalEmbedding
from baguan.models.losses import state_mae, weighted_mae
from baguan.models.speed import Speed, accelerate
from baguan.models.swin import SwinBlock, Windows
from baguan.storage.grid import Grid
from baguan.tasks.config.loading import load_config
from baguan.tasks.model.files import build_forecaster
from baguan.tasks.model.settings import Architecture

PAPER = load_config("paper")
NARROW = {
    "patch": 2,
    "width": 16,
    "depth": 2,
    "heads": 2,
    "window": (2, 4),
    "token_width": 8,
    "ensemble_queries": 3,
}
NOON = (torch.tensor([10]), torch.tensor([12]))


def awake(module):
    """With random weights in place of the zeros that make a new network the identity."""
    torch.manual_seed(0)
    for parameter in module.parameters():
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.3)
    return module.eval().requires_grad_(False)


def narrow(grid, **changes):
    return awake(
        build_forecaster(
            Architecture(network=PAPER.forecaster.network.model_copy(update=NARROW | changes)),
            PAPER.channels(),
            6,
            grid,
        )
    )


def test_the_paper_forecaster_has_the_derived_size():
    with torch.device("meta"):
        model = build_forecaster(
            Architecture(network=PAPER.forecaster.network), PAPER.channels(), 6, Grid.whole_globe(0.1)
        )
    assert sum(parameter.numel() for parameter in model.parameters()) == 815_477_888
    assert model.network.shape.tokens == (200, 400)
    assert [len(group) for group in model.network.shape.groups] == [9, 7] * 5 + [15, 6]


def test_every_input_channel_reaches_the_backbone():
    model = narrow(Grid(50, 0, 1, 1, 4, 6))
    state = torch.randn(1, 80, 4, 6)
    # Precipitation has no skip connection, so it can only change by way of the backbone.
    rain = model(state, *NOON)[:, 80:]
    for channel in range(80):
        changed = state.clone()
        changed[:, channel] += 1
        assert (model(changed, *NOON)[:, 80:] - rain).abs().max() > 1e-4, channel
    for static in range(6):
        model.statics.zero_()[static] = 1
        assert (model(state, *NOON)[:, 80:] - rain).abs().max() > 1e-4, static


@pytest.mark.parametrize("grid", [Grid(50, 0, 1, 1, 1, 1), Grid(50, 0, 1, 1, 7, 13), Grid.whole_globe(360 / 17)])
@pytest.mark.parametrize("last_row", ["pad", "copy"])
def test_every_point_of_any_grid_is_predicted(grid, last_row):
    state = torch.randn(1, 82, *grid.shape)
    increments = narrow(grid, last_row=last_row)(state, *NOON)[:, :80] - state[:, :80]
    assert increments.shape == (1, 80, *grid.shape) and increments.abs().amax(dim=1).min() > 0
    if last_row == "copy" and grid.rows > 1:
        torch.testing.assert_close(increments[:, :, -1], increments[:, :, -2])


def test_missing_points_do_not_spread_and_outputs_are_bounded():
    model, state = narrow(Grid(50, 0, 1, 1, 4, 6)), torch.randn(1, 82, 4, 6)
    model.valid[3, :2] = False
    model.lower[80:] = 0
    state[0, 3, :2] = torch.nan
    result = model.constrain(model(state, *NOON))
    assert torch.equal(result[0].isnan(), ~model.valid) and result[:, 80:].min() == 0


@pytest.mark.parametrize("cols", [8, 11])
@pytest.mark.parametrize("periodic", [True, False])
def test_longitude_wraps_only_when_periodic_and_latitude_never(cols, periodic):
    block = awake(SwinBlock(8, 2, (4, 4), shifted=True, periodic=periodic))
    tokens = torch.randn(1, 8, cols, 8)
    nudged = tokens.clone()
    nudged[0, 0, 0] += 1
    moved = (block(nudged) - block(tokens)).abs().amax(dim=-1)[0] > 0
    assert moved[1, 1] and not moved[-1].any()
    assert moved[0, -1] == periodic


def test_the_folded_embedding_equals_the_plain_formula():
    embedding = awake(HierarchicalEmbedding([[0, 1, 2], [2, 3], [4]], 9, 8, 2, 3, 24)).double()
    for attention in (*embedding.within_groups, embedding.across_groups):
        attention.queries.normal_()
    patches = torch.randn(7, 5, 9, dtype=torch.float64)

    def attend(layer, tokens):
        logits = layer.query(layer.queries) @ layer.key(tokens).transpose(1, 2) / math.sqrt(8)
        return layer.out(logits.softmax(dim=-1) @ layer.value(tokens))

    tokens = torch.einsum("ncp,cpd->ncd", patches, embedding.patch_weight)
    tokens = tokens + embedding.patch_bias + embedding.channel_embedding
    pairs = zip(embedding.within_groups, embedding.groups, strict=True)
    summaries = torch.cat([attend(layer, tokens[:, group]) for layer, group in pairs], dim=1)
    torch.testing.assert_close(
        embedding(patches), embedding.norm(attend(embedding.across_groups, summaries).flatten(1))
    )


@pytest.mark.parametrize("kind", ["tables", "harmonics"])
def test_an_unseen_day_is_read_as_the_nearest_seen(kind):
    calendar = awake(CalendarEmbedding(4, kind))
    calendar.mark_seen(torch.arange(5, 100))
    embedded = calendar(torch.tensor([120, 99, 360, 5, 50]), torch.zeros(5, dtype=torch.long))
    torch.testing.assert_close(embedded[[0, 2]], embedded[[1, 3]])
    assert not torch.allclose(embedded[4], embedded[1])


def test_the_loss_weighs_latitudes_and_ignores_missing_targets():
    prediction = torch.zeros(1, 1, 2, 2, requires_grad=True)
    loss = weighted_mae(prediction, torch.tensor([[[[1.0, torch.nan], [4.0, -4.0]]]]), torch.tensor([[3.0], [1.0]]))
    loss.backward()
    assert loss.item() == pytest.approx((3 * 1 + 4 + 4) / 5)
    assert prediction.grad.isfinite().all() and prediction.grad[0, 0, 0, 1] == 0


def loss_and_gradients(model, state, plain=False):
    model.requires_grad_(True).zero_grad()
    prediction, rows = model(state, *NOON, torch.full((1, 2, 2), 0.9)), torch.linspace(0.5, 1.5, 7)
    if plain:
        loss = weighted_mae(prediction / model.scale, state.flip(2) / model.scale, rows[:, None] * model.valid)
    else:
        loss = state_mae(prediction, state.flip(2), rows, model.valid, model.scale)
    loss.backward()
    return loss, [parameter.grad for parameter in model.parameters() if parameter.grad is not None]


def test_working_in_pieces_and_recomputing_equal_the_plain_formulas(monkeypatch):
    model, state = narrow(Grid(50, 0, 1, 1, 7, 9)), torch.randn(1, 82, 7, 9)
    model.scale.uniform_(0.5, 2)
    model.valid[3, :2], state[0, 5, 1] = False, torch.nan
    expected = loss_and_gradients(model, state, plain=True)
    monkeypatch.setattr("baguan.models.pieces._PIECE_ELEMENTS", 700)
    accelerate(model, Speed(recompute=True))
    torch.testing.assert_close(loss_and_gradients(model, state), expected)


def test_bfloat16_blocks_stay_close_and_keep_the_names_of_their_weights():
    model, state = narrow(Grid(50, 0, 1, 1, 7, 9)), torch.randn(1, 82, 7, 9)
    expected, names = model(state, *NOON), list(model.state_dict())
    accelerate(model, Speed(bfloat16=True, recompute=True))
    error = (model(state, *NOON) - expected).abs().mean()
    assert 0 < error < 0.03 * (expected - state)[:, :80].abs().mean() and list(model.state_dict()) == names


@pytest.mark.parametrize("grid", [Grid.whole_globe(10), Grid(60, 0, 1, 1, 19, 36)])
def test_overlapping_outputs_ramp_from_one_token_to_the_next_also_across_longitude_0(grid):
    sizes = PAPER.forecaster.network.model_copy(update=NARROW | {"patch": 8, "overlap": 0.25})
    network = build_forecaster(Architecture(network=sizes), PAPER.channels()[:1], 0, grid).network
    torch.nn.init.constant_(network.head.weight, 1 / sizes.width)
    tokens = torch.arange(5.0)[:, None].expand(1, 3, 5, sizes.width)
    row = network.decode(tokens, slice(0, 1))[0, 0, -1].tolist()
    assert row[13:19] == pytest.approx([1, 1.125, 1.375, 1.625, 1.875, 2], abs=1e-5) and len(row) == 36
    # The last patch's padding is the first four columns of the globe again.
    assert (row[-1], row[1]) == pytest.approx((4 / 1.375, 4 / 1.875) if grid.periodic else (4, 0), abs=1e-5)


def test_a_copy_of_an_accelerated_model_runs_its_own_weights():
    model, state = narrow(Grid(50, 0, 1, 1, 7, 9)), torch.randn(1, 82, 7, 9)
    accelerate(model, Speed(bfloat16=True, recompute=True))
    expected, duplicate = model(state, *NOON), copy.deepcopy(model)
    for parameter in model.network.blocks.parameters():
        torch.nn.init.zeros_(parameter)
    assert torch.equal(duplicate(state, *NOON), expected) and not torch.equal(model(state, *NOON), expected)


@pytest.mark.parametrize("relative_bias", [False, True])
@pytest.mark.parametrize("shifted", [False, True])
def test_a_block_is_traced_as_one_graph(shifted, relative_bias):
    block = awake(SwinBlock(8, 2, (4, 4), shifted=shifted, relative_bias=relative_bias))
    tokens, gains = torch.randn(2, 7, 9, 8), torch.rand(2, 2)
    traced = torch.compile(block.compute, fullgraph=True, backend="eager")
    torch.testing.assert_close(traced(tokens, gains), block(tokens, gains))


@pytest.mark.parametrize(
    ("grid", "periodic", "masked"), [((12, 16), True, 4), ((12, 16), False, 6), ((11, 16), True, 8)]
)
def test_only_the_windows_that_need_a_mask_get_one(monkeypatch, grid, periodic, masked):
    block, tokens = awake(SwinBlock(8, 2, (4, 4), shifted=True, periodic=periodic)), torch.randn(2, *grid, 8)
    attend, calls = torch.nn.functional.scaled_dot_product_attention, []

    def spy(query, *rest, attn_mask, scale):
        calls.append((len(query) // 2, attn_mask is not None and not attn_mask.flatten(1).all(dim=1).any()))
        return attend(query, *rest, attn_mask=attn_mask, scale=scale)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    apart = block(tokens)
    assert calls == [(masked, True), (12 - masked, False)]
    monkeypatch.setattr(Windows, "masked", lambda _: list(range(12)))
    torch.testing.assert_close(apart, block(tokens))
