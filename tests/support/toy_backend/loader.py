"""All that a new back end needs, besides its row in the registry. This one borrows torch's arithmetic."""

import torch

from mercury_engines.backends import memory
from mercury_engines.backends.loader import BackendLoader, OpenedBackend
from mercury_engines.backends.torch.backend import TorchBackend


class ToyLoader(BackendLoader):
    def unsupported_reason(self, model, options):
        return "it cannot mix adapters" if options.has_adapters else None

    def open(self, model, choice, options, progress):
        num_pages = memory.affordable_pages(model, choice, options)
        devices = [torch.device("cpu")] * model.config.num_layers
        backend = TorchBackend(model, num_pages, memory.PAGE_SIZE, torch.float32, devices)
        return OpenedBackend(backend, choice)
