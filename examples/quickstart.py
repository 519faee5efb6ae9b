from openai import OpenAI

from ctxstream.streams.client import BlockingClient

llm = OpenAI()
with BlockingClient() as ctx:  # 127.0.0.1:9092, or CTXSTREAM_BROKERS
    for question in ("Plan a weekend in Lisbon.", "And if it rains?"):
        reply = ctx.send("chat-1", question, settings={"model": "gpt-5.4", "max_context_tokens": 32_000})
        answer = llm.chat.completions.create(**reply.request).choices[0].message
        ctx.send("chat-1", answer)
        print(answer.content)
