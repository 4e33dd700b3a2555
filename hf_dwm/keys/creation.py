"""From a scheme's new design to a key: the one function that generates a key's secret."""

import secrets
from typing import Any

from hf_dwm.keys.key import Key
from hf_dwm.keys.key_file import SECRET_BYTES, KeyContent
from hf_dwm.keys.stored_design import StoredDesign
from hf_dwm.schemes.base import KeySource
from hf_dwm.schemes.registry import get_scheme
from hf_dwm.statistics.correction import DEFAULT_ALPHA, check_alpha_reachable


def create_key(
    scheme_name: str,
    source: KeySource,
    config: Any,
    dataset_options: dict[str, str | int],
) -> Key:
    """Return the same key in all processes. Its secret is drawn after its design is fixed."""
    scheme = get_scheme(scheme_name)
    design, state = scheme.create_design(source, config)
    stored_design = StoredDesign.from_design(
        scheme_name, design, scheme.get_input_spec(design, state)
    )
    check_alpha_reachable(DEFAULT_ALPHA, stored_design.min_p_value)
    design_payload, state_payload, secret = source.runtime.broadcast_from_main(
        (stored_design.payload, state.to_payload(), secrets.token_bytes(SECRET_BYTES))
    )
    stored_design = StoredDesign.from_payload(design_payload)
    return Key(KeyContent(stored_design, state_payload, secret, dataset_options))
