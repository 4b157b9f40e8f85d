// Submits the job in the first argument, and prints its final state.
import amqp from "amqplib";

const namespace = process.env.BROKER_SCHED_NAMESPACE ?? "sched";
const connection = await amqp.connect(process.env.BROKER_SCHED_URL);
const channel = await connection.createConfirmChannel();
const { queue } = await channel.assertQueue("", { exclusive: true });
const reply = new Promise((resolve) => channel.consume(queue, resolve, { noAck: true }));

channel.publish(`${namespace}.jobs`, "default", Buffer.from(process.argv[2]), {
  persistent: true,
  priority: 4,
  replyTo: queue,
});
await channel.waitForConfirms();

console.log((await reply).content.toString());
await connection.close();
