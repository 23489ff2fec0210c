"""Other servers' protocols, as translations into jobs."""

from fastapi import APIRouter

from framequeue.api.compat import embeddings

router = APIRouter()
router.include_router(embeddings.router)
