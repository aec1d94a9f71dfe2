import pytest
import torch
from torch.nn import functional as F

from advstyle.layers.advstyle import get_style_parameters
from advstyle.objectives import Batch
from advstyle.objectives.base import compute_kl_divergence
from advstyle.objectives.jigen import generate_permutations, shuffle_tiles
from advstyle.settings import resolve_settings
from advstyle.tasks.base import create_task
from advstyle.training.builder import build_objective
from tests.tiny import TINY


def create_objective(objective, **settings):
    return build_objective(create_task(resolve_settings(**TINY, objective=objective, **settings), "abc"), "random")


def make_batch(step=0.0, progress=0.0):
    return Batch(torch.rand(8, 3, 32, 32), torch.arange(8) % 3, *torch.tensor([step, progress, 0.1]))


def test_minimax_ascends_three_times_and_excludes_sigma_from_optimizer():
    objective = create_objective("minimax", method="advstyle-pure", method_options="p=1")
    calls = []
    objective(make_batch())
    scales = get_style_parameters(objective)
    before = [p.clone() for p in objective.parameters()]
    objective.model.register_forward_hook(lambda *_: calls.append(1))
    objective.before_step(make_batch())
    moved = {p for p, old in zip(objective.parameters(), before, strict=True) if not torch.equal(p, old)}
    assert (len(calls), moved) == (3, set(scales))
    assert set(objective.trained_parameters()) == set(objective.parameters()) - moved


def test_permutations_have_large_hamming_distance():
    permutations = generate_permutations()
    distances = (permutations[:, None] != permutations).sum(2)
    assert permutations[0].tolist() == list(range(9))
    assert len({tuple(order) for order in permutations}) == 31
    assert distances.sum() / (31 * 30) > 8.1


def test_shuffle_tiles_permutes_intact_tiles():
    tiles = torch.arange(18.0).reshape(2, 1, 3, 3).expand(-1, 3, -1, -1)
    images = F.pad(tiles.repeat_interleave(4, 2).repeat_interleave(2, 3), (0, 1, 0, 2), value=-1)
    permutations = torch.tensor(generate_permutations()[[0, 5]])
    shuffled = shuffle_tiles(images, permutations, 0)
    assert torch.equal(shuffled[0], images[0])
    assert shuffled[1, 0, :12:4, :6:2].flatten().tolist() == (permutations[1] + 9).tolist()
    assert (shuffled[:, :, 12:] == -1).all()


@pytest.mark.parametrize(("step", "update_rate"), [(0.0, 1), (3.0, 0.25), (1e5, 0.0005)])
def test_fact_teacher_is_moving_average_with_separate_style_layers(step, update_rate):
    objective = create_objective("fact")
    student = objective.model.fc.bias
    teacher = objective.teacher.fc.bias
    with torch.no_grad():
        teacher.zero_()
        student.fill_(1)
        objective.after_step(make_batch(step))
    assert teacher.tolist() == pytest.approx([update_rate] * 3, rel=1e-3)
    assert not set(get_style_parameters(objective.teacher)) & set(get_style_parameters(objective.model))


def test_kl_divergence_matches_pytorch_and_detaches_teacher():
    student, teacher = torch.randn(2, 5, 4).unbind()
    expected = F.kl_div((student / 10).log_softmax(1), (teacher / 10).softmax(1), reduction="batchmean")
    torch.testing.assert_close(compute_kl_divergence(student, teacher, 10), expected)
    assert not compute_kl_divergence(student, teacher.requires_grad_()).requires_grad
