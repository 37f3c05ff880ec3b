"""Weights follow their classes and keypoints by name."""

import copy

import pytest
import torch
from support.library_cases import config_of, weights_of
from support.models import full_head, head_inputs, small_head
from torch import nn

from roihead.export import load_model
from roihead.head import MaskScoring, SeesawClassifier
from roihead.models.kept_weights import follow_classes, follow_keypoints

NAMES = ["background", "cat", "dog", "fox"]


def assert_only_labels_differ(before, after, old_label_of):
    assert len(before["scores"].flatten()) > 5
    after = dict(after, labels=torch.tensor(old_label_of)[after["labels"].long()].to(before["labels"].dtype))
    torch.testing.assert_close(after, before, atol=1e-3, rtol=1e-4)


def test_another_order_changes_only_the_labels():
    scoring = MaskScoring(8, 4, (4, 8), width=2, hidden=8)
    nn.init.normal_(scoring.predictor.weight)
    nn.init.uniform_(scoring.predictor.bias, 0.3, 0.8)
    head = full_head(mask_pool=None, branches={"scoring": scoring})
    inputs = head_inputs()
    before = head(*inputs)
    result = follow_classes(head, NAMES, ["Fox", "cat", "dog"])
    assert str(result) == "classes: 3 keep their weights by name (Fox, cat, dog)"
    assert_only_labels_differ(before, head(*inputs), [0, 3, 1, 2])


@pytest.mark.parametrize(
    "name",
    [
        "detectron2_point_rend",
        "mmdetection_cascade",
        *(
            pytest.param(f"mmdetection_{family}", marks=pytest.mark.full_size)
            for family in ("convnext", "dcn", "grid", "hrnet", "regnet", "res2net", "resnest", "standardised", "swin")
        ),
    ],
)
def test_another_order_in_the_libraries_heads(name, tmp_path):
    torch.save(weights_of(name), tmp_path / "w.pth")
    model = load_model(config_of(name), tmp_path / "w.pth")
    images = [torch.rand(3, 64, 80)]
    names = [f"animal {label}" for label in range(model.roi_heads.num_classes - 1)]
    has_no_rpn = name == "mmdetection_grid"
    targets = [{"proposals": torch.tensor([[4.0, 6, 40, 50], [30, 10, 76, 60]])}] if has_no_rpn else None
    with torch.no_grad():
        [before] = model(images, targets)
        follow_classes(model.roi_heads, [*names, "background"], [*names[1:], names[0]])
        [after] = model.eval()(images, targets)
    assert_only_labels_differ(before, after, [*range(1, len(names)), 0])


def test_overlapping_classes():
    head = small_head(masks=True, classifier=SeesawClassifier(4))
    head.classifier.seen += torch.tensor([5, 6, 7, 8])
    old = copy.deepcopy(head)
    result = follow_classes(head, NAMES, ["owl", "fox", "elk", "cat"])
    assert (result.kept, result.new) == (["fox", "cat"], ["owl", "elk"])
    features = torch.randn(5, 32)
    (old_logits, old_deltas), (logits, deltas) = old.box_predictor(features), head.box_predictor(features)
    torch.testing.assert_close(logits[:, [0, 2, 4]], old_logits[:, [0, 3, 1]])
    torch.testing.assert_close(deltas.view(5, 5, 4)[:, [2, 4]], old_deltas.view(5, 4, 4)[:, [3, 1]])
    maps = torch.randn(1, 256, 2, 2)
    torch.testing.assert_close(head.mask_predictor(maps)[:, [2, 4]], old.mask_predictor(maps)[:, [3, 1]])
    assert head.classifier.seen.tolist() == [5, 0, 8, 0, 6]


@pytest.mark.parametrize(("old_names", "new_names"), [(None, ["a", "b", "c"]), (NAMES, ["0", "1", "2"])])
def test_without_names_the_order_counts(old_names, new_names):
    head = small_head()
    state = copy.deepcopy(head.state_dict())
    assert "by their order" in str(follow_classes(head, old_names, new_names))
    torch.testing.assert_close(head.state_dict(), state)


def test_keypoints_follow_their_names():
    head = full_head()
    inputs = head_inputs()
    before = head(*inputs)["keypoints"]
    result = follow_keypoints(head, ["nose", "ear", "tail"], ["tail", "paw", "nose", "ear"], count=4)
    assert result.new == ["paw"]
    torch.testing.assert_close(head(*inputs)["keypoints"][:, :, [2, 3, 0]], before)


def test_a_predictor_that_cannot_be_reordered_is_refused():
    head = small_head()
    head.box_predictor = nn.Sequential(head.box_predictor)
    follow_classes(head, NAMES, ["cat", "dog", "wolf"])
    with pytest.raises(ValueError, match="cannot be reordered"):
        follow_classes(head, NAMES, ["dog", "cat", "fox"])


def test_numbers_are_names_if_both_sides_have_them():
    head = small_head()
    inputs = head_inputs()
    before = head(*inputs)
    assert follow_classes(head, ["background", "5", "10", "20"], ["20", "5", "10"]).by_name
    assert_only_labels_differ(before, head(*inputs), [0, 3, 1, 2])
