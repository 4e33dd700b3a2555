"""Templates of cards and reports, installed as `hf_dwm.model_cards`."""
