from openai import OpenAI

from ctxstream.streams.client import BlockingClient

llm = OpenAI()
with BlockingClient() as ctx:  # 127.0.0.1:9092, or CTXSTREAM_BROKERS
    for question in ("Plan a weekend in Lisbon.", "And if it rains?"):
        reply = ctx.send("chat-1", question, settings={"model": "gpt-5.4", "max_context_tokens": 32_000})
        response = llm.chat.completions.create(**reply.request)
        ctx.send("chat-1", response)  # Adds the answer, and corrects the token counts from its usage.
        print(response.choices[0].message.content)
