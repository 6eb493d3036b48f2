from tests.evaluation.conftest import make_task, private_cache_home, tiny_backbone, univfast

__all__ = ["make_task", "private_cache_home", "tiny_backbone", "univfast"]
