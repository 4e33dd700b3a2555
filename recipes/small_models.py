"""Networks for 32 px, registered with timm: four that 2 CPU cores can train, and the papers'."""

from itertools import pairwise

import torch
from timm.layers import ClassifierHead
from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from timm.models.resnet import BasicBlock, ResNet, downsample_conv
from torch import nn

default_cfgs = generate_default_cfgs(
    {
        name: {"input_size": (3, 32, 32), "first_conv": "features.0", "classifier": "head.fc"}
        for name in ("vgg6_32px", "vgg5_32px", "resnet6_32px", "densenet_32px")
    }
    | {"resnet18_32px": {"input_size": (3, 32, 32), "first_conv": "conv1", "classifier": "fc"}}
)


class PairwiseMaximum(torch.autograd.Function):
    """The maximum over an axis of length 2."""

    @staticmethod
    def forward(context, values, axis):
        first, second = values.unbind(axis)
        context.first_weight, context.axis = (first - second).sign_().add_(1).mul_(0.5), axis
        return torch.maximum(first, second)

    @staticmethod
    def backward(context, gradient):
        first = gradient * context.first_weight
        return torch.stack([first, gradient - first], context.axis), None


class MaxPool(nn.Module):
    """As `MaxPool2d(2)`, whose bf16 kernels take a third of a training step on a CPU."""

    def forward(self, maps):
        _, _, height, width = maps.shape
        rows = maps.permute(0, 2, 3, 1)[:, : height // 2 * 2, : width // 2 * 2]
        for axis in (1, 2):
            rows = PairwiseMaximum.apply(rows.unflatten(axis, (-1, 2)), axis + 1)
        return rows.permute(0, 3, 1, 2)


def create_plain_layers(widths, channel_count):
    """3 x 3 convolutions. A negative width is followed by max pooling."""
    for width in widths:
        yield nn.Conv2d(channel_count, abs(width), 3, padding=1, bias=False)
        if width < 0:
            yield MaxPool()
        channel_count = abs(width)
        yield from (nn.BatchNorm2d(channel_count), nn.ReLU(inplace=True))


def create_residual_layers(widths, channel_count):
    yield from create_plain_layers(widths[:1], channel_count)
    for input_width, output_width in pairwise(map(abs, widths)):
        yield BasicBlock(
            input_width, output_width, 2, downsample_conv(input_width, output_width, 1, 2)
        )


class DenseLayer(nn.Sequential):
    def forward(self, maps):
        return torch.cat([maps, super().forward(maps)], 1)


def create_dense_layers(widths, channel_count):
    """A stem, and then for each width a transition and two densely connected convolutions."""
    yield from create_plain_layers(widths[:1], channel_count)
    channel_count = -widths[0]
    for index, width in enumerate(widths[1:]):
        if index:
            yield nn.AvgPool2d(2)
            yield nn.Conv2d(channel_count, channel_count := width // 2, 1, bias=False)
            yield from (nn.BatchNorm2d(channel_count), nn.ReLU(inplace=True))
        growth = (width - channel_count) // 2
        for input_count in (channel_count, channel_count + growth):
            yield DenseLayer(*create_plain_layers([growth], input_count))
        channel_count = width


class SmallNetwork(nn.Module):
    def __init__(self, create_layers, widths, num_classes=10, in_chans=3):
        super().__init__()
        self.features = nn.Sequential(*create_layers(widths, in_chans))
        self.head = ClassifierHead(widths[-1], num_classes)
        self.num_classes, self.num_features = num_classes, widths[-1]

    def get_classifier(self):
        return self.head.fc

    def reset_classifier(self, num_classes, global_pool=None):
        self.num_classes = num_classes
        self.head.reset(num_classes, global_pool)

    def forward(self, pixels):
        return self.head(self.features(pixels))


def build_network(name, create_layers, widths, pretrained, options):
    return build_model_with_cfg(
        SmallNetwork, name, pretrained, create_layers=create_layers, widths=widths, **options
    )


@register_model
def vgg6_32px(pretrained=False, **options):
    return build_network(
        "vgg6_32px", create_plain_layers, (-32, 48, -64, 96, -128, 160), pretrained, options
    )


@register_model
def vgg5_32px(pretrained=False, **options):
    return build_network(
        "vgg5_32px", create_plain_layers, (-32, 48, -64, -96, 128), pretrained, options
    )


@register_model
def resnet6_32px(pretrained=False, **options):
    return build_network(
        "resnet6_32px", create_residual_layers, (-32, 64, 128), pretrained, options
    )


@register_model
def densenet_32px(pretrained=False, **options):
    return build_network(
        "densenet_32px", create_dense_layers, (-32, 96, 160, 256), pretrained, options
    )


@register_model
def resnet18_32px(pretrained=False, **options):
    """With the stem that keeps the input's resolution."""
    layout = {"block": BasicBlock, "layers": (2, 2, 2, 2)}
    model = build_model_with_cfg(ResNet, "resnet18_32px", pretrained, **layout, **options)
    model.conv1, model.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    return model
