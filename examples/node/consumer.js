// node consumer.js [COUNT]   Prints the request of each reply, and stops after COUNT replies.
import { kafka, topics } from "./kafka.js";

let remaining = Number(process.argv[2] ?? Infinity);
// Delivery is at least once. A backend would look each reply up among the turns it is waiting for.
const seen = new Set();

function handle(reply) {
  const turn = JSON.stringify([reply.session_id, reply.turn_id]);
  if (seen.has(turn)) return;
  seen.add(turn);
  if (reply.status === "ok") {
    // Ready for the provider: await openai.chat.completions.create(reply.request)
    console.log(JSON.stringify({ turn_id: reply.turn_id, request: reply.request }));
  } else if (reply.status === "error") {
    console.error(JSON.stringify({ turn_id: reply.turn_id, error: reply.error }));
  }
  if (--remaining === 0) consumer.disconnect();
}

const consumer = kafka.consumer({
  groupId: `${topics.contexts}.node-example`,
  allowAutoTopicCreation: false,
  maxWaitTimeInMs: 500,
});
await consumer.connect();
await consumer.subscribe({ topic: topics.contexts, fromBeginning: true });
await consumer.run({ eachMessage: async ({ message }) => handle(JSON.parse(message.value)) });
