"""Start the Space: `python space/app.py`."""

import os

# Set before the libraries that read them are imported. Worker processes inherit them.
os.environ.update(
    GRADIO_ANALYTICS_ENABLED="False",
    HF_HUB_DISABLE_IMPLICIT_TOKEN="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    USE_HUB_KERNELS="0",
)
if cores := os.environ.get("CPU_CORES"):  # a Space sees all of its machine's cores, and may use only these
    os.environ.setdefault("OMP_NUM_THREADS", cores)

if __name__ == "__main__":  # worker processes run this file too, and have no use for Gradio
    from axquant_space.server import main

    main()
