/* Counter images, and the made-up value of each metric.
 *
 * Launched blocks, warps and threads and the duration follow from the launch. The rest only have a plausible size.
 *
 * Settings: VALUES is METRIC=NUMBER, any number of times, separated by commas. It overrides those metrics. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "counters.h"

static const double CYCLES_A_NANOSECOND = 1.5;

uint64_t sim_hash(const void *bytes, size_t size) {
    uint64_t hash = 14695981039346656037u;
    for (const uint8_t *byte = bytes; size--; byte++) hash = (hash ^ *byte) * 1099511628211u;
    return hash;
}

SimImage sim_image(const uint8_t *bytes, size_t size) {
    SimImage image;
    SIM_REQUIRE(bytes && size >= sizeof image, "a counter image is missing or cut");
    memcpy(&image, bytes, sizeof image);
    SIM_REQUIRE(image.magic == SIM_IMAGE_MAGIC, "a counter image was freed, moved or never initialised");
    SIM_REQUIRE(image.size == size, "a counter image of %zu bytes was passed as %zu", (size_t)image.size, size);
    return image;
}

SimRange sim_image_range(const uint8_t *bytes, size_t size, size_t index) {
    SimRange range;
    SIM_REQUIRE(index < sim_image(bytes, size).count, "range %zu is out of bounds", index);
    memcpy(&range, bytes + sizeof(SimImage) + index * sizeof range, sizeof range);
    return range;
}

char *sim_range_name(SimRange range, const char *delimiter) {
    char *name;
    size_t size;
    SIM_REQUIRE(delimiter, "a range's name was asked for with no delimiter");
    FILE *out = open_memstream(&name, &size);
    for (const char *at = range.name; *at; at++) *at == *SIM_NESTING ? fputs(delimiter, out) : fputc(*at, out);
    fclose(out);
    return name;
}

/* A list holds each metric's name up to its first dot, between spaces: every rollup of a counter comes with it. */
static bool lists(const char *list, const char *metric) {
    size_t length = strcspn(metric, ".");
    for (const char *at = list; at; at = strchr(at + 1, ' '))
        if (!strncmp(at + 1, metric, length) && at[1 + length] == ' ') return true;
    return false;
}

const char *sim_metric_list(const char *list, const char **metrics, size_t count) {
    char *text;
    size_t size;
    FILE *out = open_memstream(&text, &size);
    fputs(list ?: " ", out);
    for (size_t i = 0; i < count; i++) fprintf(out, "%.*s ", (int)strcspn(metrics[i], "."), metrics[i]);
    fclose(out);
    list = sim_intern(text);
    free(text);
    return list;
}

static bool overridden(const char *metric, double *value) {
    size_t length = strlen(metric);
    for (const char *at = sim_text_setting("VALUES"); at; at = strchr(at, ','), at += !!at)
        if (!strncmp(at, metric, length) && at[length] == '=') return sscanf(at + length + 1, "%lf", value) == 1;
    return false;
}

double sim_value(const SimImage *image, const SimRange *range, const char *metric) {
#define HAS(text) (strstr(metric, text) != NULL)
    double value, cycles = range->nanoseconds * CYCLES_A_NANOSECOND;
    if (!range->complete || !lists(image->room_for, metric) || !lists(image->collected, metric)) return NAN;
    if (overridden(metric, &value)) return value;

    unsigned seed = sim_hash(metric, strcspn(metric, ".")) % 1000;
    double share = HAS("dram__throughput") || HAS("memory_throughput") ? 0.82 : 0.05 + seed / 2000.0;
    if (HAS(".pct")) return 100 * share;
    if (HAS(".ratio")) return share;

    double units = HAS("smsp__") ? 4 * image->multiprocessors : HAS("sm__") || HAS("l1tex__") ? image->multiprocessors : 1;
    value = HAS("ctas_launched")      ? range->blocks
          : HAS("warps_launched")     ? range->warps
          : HAS("threads_launched")   ? range->threads
          : HAS("time_duration")      ? range->nanoseconds
          : HAS("__cycles_")          ? cycles * units
          : HAS("bytes_read")         ? 8 * range->threads
          : HAS("bytes_write")        ? 4 * range->threads
          : HAS("bytes")              ? 12 * range->threads
          : HAS("thread_inst")        ? range->threads
          : HAS("__inst_executed.")   ? 16 * range->warps
                                      : range->warps * (1 + seed % 16);
    if (HAS(".peak_sustained")) value = HAS("bytes") ? 2048 : 128 * image->multiprocessors;
    if (HAS(".avg") || HAS(".min") || HAS(".max")) value /= units;
    if (HAS(".per_second")) value = range->nanoseconds ? value * 1e9 / range->nanoseconds : 0;
    if (HAS(".per_cycle")) value = cycles ? value / cycles : 0;
    return value;
}
