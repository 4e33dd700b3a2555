"""Publishing to the Hub: output manifests, file allow-lists, cards and checked uploads."""
