import java.util.List;
import java.util.Map;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** Refuses what managed services do: batches over 1 MiB, and every topic setting but a few. */
public class ManagedPolicy implements CreateTopicPolicy {
    private static final List<String> ALLOWED =
        List.of("cleanup.policy", "max.message.bytes", "message.timestamp.type", "retention.ms");

    @Override
    public void validate(RequestMetadata topic) {
        if (topic.topic().startsWith("__")) return;
        topic.configs().forEach((key, value) -> {
            if (!ALLOWED.contains(key) || key.equals("max.message.bytes") && Long.parseLong(value) > 1 << 20) {
                throw new PolicyViolationException("This plan does not allow " + key + "=" + value);
            }
        });
    }

    @Override
    public void configure(Map<String, ?> settings) {}

    @Override
    public void close() {}
}
