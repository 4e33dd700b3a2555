"""timm backbones under `transformers.Trainer`."""
