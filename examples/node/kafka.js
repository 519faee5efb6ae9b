// What the producer and the consumer share.
import { decompress } from "fzstd";
import kafkajs from "kafkajs";

// Replies are compressed with zstd, which KafkaJS reads only through a codec.
kafkajs.CompressionCodecs[kafkajs.CompressionTypes.ZSTD] = () => ({
  decompress: async (buffer) => Buffer.from(decompress(buffer)),
});

const prefix = process.env.CTXSTREAM_PREFIX ?? "ctx";
export const topics = { turns: `${prefix}.turns`, contexts: `${prefix}.contexts` };
export const partitioner = kafkajs.Partitioners.DefaultPartitioner;
export const kafka = new kafkajs.Kafka({
  brokers: (process.env.CTXSTREAM_BROKERS ?? "127.0.0.1:9092").split(","),
  logLevel: kafkajs.logLevel.NOTHING,
});
