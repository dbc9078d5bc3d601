"""A whole driver: it teaches the model to be brief, scoring each group itself."""

import asyncio
import sys

import grpc

from rollmesh import Client, v1

QUESTIONS = ["What is rain?", "What is a violin?", "What is Saturn?", "What is bread?"]


async def train_on(client: Client, token: v1.CapacityToken) -> None:
    # The slot picks the prompt, so a slot that is granted again gets the same one.
    question = QUESTIONS[token.slot % len(QUESTIONS)]
    request = v1.GenerateRequest(
        purpose=v1.Purpose.PURPOSE_TRAIN,
        run_id=await client.run_id(),
        capacity_token=token.id,
        prompt=v1.Prompt(messages=[v1.Message(role="user", content=question)]),
        group_size=8,
        sampling=v1.SamplingSettings(temperature=1.0, top_k=64, max_new_tokens=32),
        mask=v1.MaskSettings(mode=v1.MaskMode.MASK_MODE_RECORD),
        reward=v1.RewardSettings(mode=v1.RewardMode.REWARD_MODE_NONE),
        return_group=True,
    )
    try:
        group = (await client.generate(request)).group
        for sample in group.samples:
            sample.reward = -len(sample.token_ids)
        await client.submit(token.id, group)
    except grpc.aio.AioRpcError as error:
        await client.release(token.id, v1.ReleaseReason.RELEASE_REASON_FAILED, error.details())


async def main(run_dir: str) -> None:
    tasks: dict[str, asyncio.Task[None]] = {}
    async with Client.from_run_dir(run_dir) as client, asyncio.TaskGroup() as group:
        while True:
            # This returns within a second, so the leases are renewed often enough.
            grant = await client.acquire(64)
            if grant.run.phase != v1.RunPhase.RUN_PHASE_RUNNING:
                break
            tasks |= {
                token.id: group.create_task(train_on(client, token)) for token in grant.tokens
            }
            for ended in await client.renew(tasks):
                tasks.pop(ended).cancel()
    if grant.run.failure:
        sys.exit(grant.run.failure)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
