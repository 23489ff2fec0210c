"""/v1/jobs/{id}/files: the pictures that a job has made."""

from fastapi import APIRouter, Response

from framequeue.api.service import Served

PNG = "image/png"

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])


@router.get("/{id}/files/{name}", response_class=Response, responses={200: {"content": {PNG: {}}}})
async def get_job_file(id: str, name: str, service: Served) -> Response:
    """A picture whose address is in the job's result. That address is also good as another job's input."""
    return Response(await service.picture(id, name), media_type=PNG)
