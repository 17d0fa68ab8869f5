"""What the benchmark does inside vLLM's worker."""

import threading
import time

import torch

from bench.gpu.copies import sweep_rig
from kvcached.connectors._shared import transfer
from kvcached.connectors._shared.link import Link


class Extension:
    """vLLM adds these methods to its worker."""

    def randomize_weights(self) -> None:
        """With vLLM's tiny dummy weights, wrong KV would give the same tokens."""
        torch.manual_seed(0)
        with torch.inference_mode():
            for weight in self.model_runner.get_model().parameters():
                if weight.ndim > 1:
                    weight.normal_(std=1.3 * weight.shape[-1] ** -0.5)
                else:
                    weight.fill_(1)

    def start_loading(self, uds: str, width: int, size: int, way: str) -> None:
        """Load into spare pages without a pause, through the connector's own path.

        Requests that hit would add prefills to the steps, which would hide what the copies cost.
        """
        link = Link(uds, 60)
        rig, stop, loads = sweep_rig(link, self.device, width, size, way), threading.Event(), []
        rig.save()

        def keep_loading() -> None:
            while not stop.is_set():
                loads.append(rig.load())

        thread, start = threading.Thread(target=keep_loading, daemon=True), time.perf_counter()
        thread.start()

        def finish() -> float:
            assert thread.is_alive(), "a load failed"
            stop.set()
            thread.join()
            rate = len(loads) * rig.bytes / (time.perf_counter() - start)
            transfer.close(link)
            return rate

        self._finish_loading = finish

    def stop_loading(self) -> float:
        """Returns the bytes a second that were loaded."""
        return vars(self).pop("_finish_loading")()
