"""Other dataset watermarks, written from their papers' descriptions, for `compare.py`."""

from baselines import clean_label, dirty_label, taggants, twins

BASELINES = {
    "badnets": dirty_label.apply_badnets,
    "blend": dirty_label.apply_blend,
    "ubw-p": dirty_label.apply_ubw_p,
    "lcba": clean_label.apply_lcba,
    "htba": clean_label.apply_htba,
    "ubw-c": clean_label.apply_ubw_c,
    "taggants": taggants.apply_taggants,
    "twins": twins.apply_twins,
}
