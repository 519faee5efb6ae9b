// A chat through the gateway: npm install && npm start -- "Plan a weekend in Lisbon." "And if it rains?"
import OpenAI from "openai";

// The base URL is the only change. The key comes from OPENAI_API_KEY, as always.
const client = new OpenAI({ baseURL: process.env.GATEWAY_URL ?? "http://127.0.0.1:8700/v1" });
const messages: OpenAI.ChatCompletionMessageParam[] = [];

for (const question of process.argv.slice(2)) {
  messages.push({ role: "user", content: question });
  const { data: stream, response } = await client.chat.completions
    .create({ model: "gpt-5.4", messages, stream: true, stream_options: { include_usage: true } })
    .withResponse();

  let answer = "";
  for await (const chunk of stream) {
    const text = chunk.choices[0]?.delta.content ?? "";
    process.stdout.write(text);
    answer += text;
  }
  messages.push({ role: "assistant", content: answer });

  const header = (name: string) => response.headers.get(`x-ctxstream-${name}`);
  console.log(`\n[${header("outcome")}: ${header("reason") ?? `${header("tokens-after")} of ${header("tokens-before")} tokens`}]`);
}
