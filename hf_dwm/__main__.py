from hf_dwm.cli import run

raise SystemExit(run())
