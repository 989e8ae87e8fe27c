"""A language model navigates from text descriptions alone: python examples/llm_agent.py DATA MAPS MODEL"""

import argparse
import re
from collections.abc import Callable

import gsvln

PROMPT = """You are finding your way through a house. Your instruction is: {instruction}

Your moves so far:
{history}

{description}

Answer with the number of a way to go, or with STOP if you have arrived."""


def walk(env: gsvln.Environment, episode: str, ask: Callable[[str], str]) -> None:
    """Run one episode of `env` to its end.

    Args:
        env: An environment with maps.
        episode: One of `env.ids`.
        ask: Any function from a prompt to a reply. A reply without a candidate's index counts as STOP.
    """
    obs = env.reset(episode)
    history: list[str] = []
    while not obs.done:
        history_text = "\n".join(history) or "None."
        prompt = PROMPT.format(instruction=obs.instruction, history=history_text, description=obs.description)
        match = re.search(r"(\d+)|STOP", ask(prompt))
        if not (match and match[1] and int(match[1]) < len(obs.candidates)):
            obs = env.step(None)
            continue
        index = int(match[1])
        candidate_lines = obs.description.splitlines()[-len(obs.candidates) :]
        history.append(candidate_lines[index].removeprefix(f"{index}. "))
        obs = env.step(obs.candidates[index].viewpoint)


def main() -> None:
    """Print the success rate of a Hugging Face chat model on the first episodes of R2R's val_unseen."""
    import transformers

    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "maps", "model"):
        parser.add_argument(name)
    parser.add_argument("--episodes", type=int, default=10)
    args = parser.parse_args()

    pipeline = transformers.pipeline("text-generation", args.model, model_kwargs={"use_kernels": False})

    def generate_reply(prompt: str) -> str:
        [result] = pipeline([{"role": "user", "content": prompt}], max_new_tokens=8, do_sample=False)
        return result["generated_text"][-1]["content"]

    env = gsvln.Environment(args.data, args.maps, task="r2r", split="val_unseen")
    for episode_id in env.ids[: args.episodes]:
        walk(env, episode_id, generate_reply)
    print(f"SR {env.scores(partial=True)['sr']:.1f}")


if __name__ == "__main__":
    main()
