from types import ModuleType

instruction_sets: dict[str, ModuleType]
cuda: ModuleType | None
max_cuda_selection: int
