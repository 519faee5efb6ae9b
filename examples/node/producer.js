// node producer.js SESSION TEXT...   Sends each text as a user's turn.
import { randomUUID } from "node:crypto";
import { kafka, partitioner, topics } from "./kafka.js";

const [session, ...texts] = process.argv.slice(2);
if (texts.length === 0) {
  console.error("usage: node producer.js SESSION TEXT...");
  process.exit(2);
}

const producer = kafka.producer({ createPartitioner: partitioner, allowAutoTopicCreation: false });
await producer.connect();
for (const content of texts) {
  // With an id, a retry adds nothing. The key names the session, and keeps its turns in order.
  const turn = { id: randomUUID(), message: { role: "user", content } };
  await producer.send({ topic: topics.turns, messages: [{ key: session, value: JSON.stringify(turn) }] });
  console.log(turn.id);
}
await producer.disconnect();
