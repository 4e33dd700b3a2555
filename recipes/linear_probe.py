"""A suspect that fits only a linear head on a frozen backbone."""

from itertools import batched

import torch
from sklearn.linear_model import LogisticRegression

from hf_dwm.data.store import ImageStore
from hf_dwm.models.backbones import create_classifier, save_classifier
from hf_dwm.training.collator import ImageCollator
from hf_dwm.utils.device import get_device

INVERSE_REGULARIZATION = 0.1


@torch.no_grad()
def extract_features(network, collator, store):
    features, labels = [], []
    for indices in batched(range(len(store)), 64, strict=False):
        batch = collator([store[index] for index in indices])
        maps = network.forward_features(batch["pixel_values"])
        features.append(network.forward_head(maps, pre_logits=True).cpu())
        labels.append(batch["labels"])
    return torch.cat(features).numpy(), torch.cat(labels).numpy()


def train_linear_probe(training_split, test_split, checkpoint, image_size, directory):
    """Save the classifier in `directory`, and return its accuracy on `test_split`."""
    stores = [ImageStore(split, image_size) for split in (training_split, test_split)]
    classes = training_split.resolve_classes(stores[0].labels)
    model = create_classifier(checkpoint, image_size, classes).to(get_device()).eval()
    collator = ImageCollator(
        {name: index for index, name in enumerate(classes)},
        image_size,
        *(model.config.pretrained_cfg[name] for name in ("mean", "std")),
        low_resolution_side=None,
        augment=False,
        device=get_device(),
    )
    training, test = (extract_features(model.timm_model, collator, store) for store in stores)
    probe = LogisticRegression(C=INVERSE_REGULARIZATION, max_iter=1000).fit(*training)
    model.timm_model.get_classifier().load_state_dict(
        {"weight": torch.tensor(probe.coef_), "bias": torch.tensor(probe.intercept_)}
    )
    directory.mkdir(parents=True)
    save_classifier(model, directory)
    return probe.score(*test)
