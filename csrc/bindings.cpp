// The Python module. treadle/backends/cpu/_native.pyi has its types.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bpe.h"
#include "peaks.h"
#include "plan.h"
#include "rank_memory.h"
#include "require.h"
#include "trace.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace treadle {
namespace {

template <class T, int Dimensions = 1>
using Input = nb::ndarray<const T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
template <class T>
using Output = nb::ndarray<nb::numpy, T>;
using MaybeRows = std::optional<nb::ndarray<float, nb::c_contig, nb::device::cpu>>;

template <class T>
Output<T> to_numpy(std::vector<T> values, std::initializer_list<size_t> shape) {
  auto* owned = new std::vector<T>(std::move(values));
  return {owned->data(), shape,
          nb::capsule(owned, [](void* vector) noexcept { delete static_cast<std::vector<T>*>(vector); })};
}

template <class T, int Dimensions = 1>
Input<T, Dimensions> array_field(nb::handle object, const char* name) {
  Input<T, Dimensions> array;
  if (!nb::try_cast(object.attr(name), array) || !array.is_valid())
    throw std::invalid_argument(std::string(name) + " is not an array of the right shape");
  return array;
}

template <class T, int Dimensions = 1>
std::vector<T> copy_field(nb::handle object, const char* name) {
  const auto array = array_field<T, Dimensions>(object, name);
  return {array.data(), array.data() + array.size()};
}

template <int Dimensions = 1, class T = int>
std::vector<T> copy_unless_none(nb::handle object, const char* name) {
  return object.attr(name).is_none() ? std::vector<T>() : copy_field<T, Dimensions>(object, name);
}

std::vector<KeptDrafts> read_kept_drafts(nb::handle inputs) {
  std::vector<KeptDrafts> kept;
  if (inputs.attr("kept_drafts").is_none()) return kept;
  const auto array = array_field<int, 2>(inputs, "kept_drafts");
  require(array.shape(1) == 3, "kept_drafts is not an array of the right shape");
  for (size_t row = 0; row < array.shape(0); ++row) kept.push_back({array(row, 0), array(row, 1), array(row, 2)});
  return kept;
}

ImageArrays read_images(nb::handle images) {
  if (images.is_none()) return {};
  return {
      .rows = copy_unless_none(images, "rows"),
      .vectors = copy_unless_none<2, float>(images, "vectors"),
      .axis_positions = copy_unless_none<2>(images, "axis_positions"),
      .lookaheads = copy_unless_none(images, "lookaheads"),
      .table_rows = copy_unless_none<2>(images, "table_rows"),
      .table_weights = copy_unless_none<2, float>(images, "table_weights"),
  };
}

BatchArrays read_batch(nb::handle inputs, int block_size) {
  const size_t table_width =
      inputs.attr("block_tables").is_none() ? 0 : array_field<int, 2>(inputs, "block_tables").shape(1);
  return {
      .token_ids = copy_field<int>(inputs, "input_ids"),
      .positions = copy_field<int>(inputs, "position_ids"),
      .slots = copy_unless_none(inputs, "slot_mapping"),
      .row_offsets = copy_field<int>(inputs, "input_offsets"),
      .past_lengths = copy_field<int>(inputs, "past_kv_lengths"),
      .block_tables = copy_unless_none<2>(inputs, "block_tables"),
      .table_width = int(std::min<size_t>(table_width, kMaxDimension)),
      .block_size = block_size,
      .logit_rows = copy_field<int>(inputs, "logit_rows"),
      .window_tables = copy_unless_none<2>(inputs, "window_block_tables"),
      .wants_eviction_scores = nb::cast<bool>(inputs.attr("tally_attention")),
      .past_state_slots = copy_unless_none(inputs, "past_state_slots"),
      .state_slots = copy_unless_none(inputs, "state_slots"),
      .draft_places = copy_unless_none(inputs, "draft_places"),
      .kept_drafts = read_kept_drafts(inputs),
      .token_types = copy_unless_none(inputs, "token_type_ids"),
      .pooled_starts = copy_unless_none(inputs, "pooled_starts"),
      .images = read_images(inputs.attr("images")),
      .adapter_indices = copy_unless_none(inputs, "adapter_slots"),
  };
}

SamplingArrays read_sampling(nb::handle sampling) {
  return {
      .vocab_size = nb::cast<int>(sampling.attr("vocab_size")),
      .reports_logits = nb::cast<bool>(sampling.attr("reports_logits")),
      .reports_processed = nb::cast<bool>(sampling.attr("reports_processed")),
      .forced_ids = copy_field<int>(sampling, "forced_ids"),
      .top_k = copy_field<int>(sampling, "top_k"),
      .num_top = copy_field<int>(sampling, "num_top"),
      .num_candidates = copy_field<int>(sampling, "num_candidates"),
      .mask_rows = copy_field<int>(sampling, "mask_rows"),
      .prompt_lengths = copy_field<int>(sampling, "prompt_lengths"),
      .temperature = copy_field<float>(sampling, "temperature"),
      .top_p = copy_field<float>(sampling, "top_p"),
      .min_p = copy_field<float>(sampling, "min_p"),
      .repetition_penalty = copy_field<float>(sampling, "repetition_penalty"),
      .frequency_penalty = copy_field<float>(sampling, "frequency_penalty"),
      .presence_penalty = copy_field<float>(sampling, "presence_penalty"),
      .noise_keys = copy_field<uint64_t>(sampling, "noise_keys"),
      .masks = copy_field<uint32_t, 2>(sampling, "masks"),
      .bias_offsets = copy_field<int>(sampling, "bias_offsets"),
      .bias_ids = copy_field<int>(sampling, "bias_ids"),
      .history_offsets = copy_field<int>(sampling, "history_offsets"),
      .history_ids = copy_field<int>(sampling, "history_ids"),
      .bias_values = copy_field<float>(sampling, "bias_values"),
  };
}

// Python runs signal handlers on its main thread only, so only there is it worth taking the GIL to look. `pause` is
// None, or else it is called now and then, while no thread of the plan's is at work.
void run_without_gil(Plan& plan, Step step, const Memory& memory, const MaybeRows& handover, const MaybeRows& looked_up,
                     bool check_signals, nb::handle pause) {
  step.states = memory.states;
  step.adapters = memory.adapters;
  step.shares_cores = !pause.is_none();
  step.scratch_format = memory.scratch_format;
  if (looked_up) step.looked_up = {looked_up->data(), looked_up->size()};
  if (handover) step.handover = {handover->data(), handover->size()};
  if (check_signals || !pause.is_none()) {
    step.poll = [pause] {
      const nb::gil_scoped_acquire gil;
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
      if (!pause.is_none()) pause();
    };
  }
  const nb::gil_scoped_release released;
  plan.run(step);
}

// If the plan has no head, as on an early pipeline stage, the result has no columns.
Output<float> run_to_logits(Plan& plan, nb::handle inputs, const Memory& memory, bool check_signals,
                            const MaybeRows& handover, const MaybeRows& looked_up, nb::handle pause) {
  const Batch batch(read_batch(inputs, memory.block_size));
  std::vector<float> logits;
  run_without_gil(plan, {batch, memory.caches, nullptr, &logits}, memory, handover, looked_up, check_signals, pause);
  const size_t rows = batch.logit_rows.size();
  const size_t width = rows ? logits.size() / rows : plan.logit_width();
  return to_numpy(std::move(logits), {rows, width});
}

nb::bytes to_bytes(const std::vector<ScoredToken>& tokens) {
  return nb::bytes(tokens.data(), tokens.size() * sizeof(ScoredToken));
}

nb::tuple run_to_tokens(Plan& plan, nb::handle inputs, const Memory& memory, bool check_signals,
                        const MaybeRows& handover, const MaybeRows& looked_up, nb::handle pause) {
  const Batch batch(read_batch(inputs, memory.block_size));
  Sampling sampling(read_sampling(inputs.attr("sampling")), batch.logit_rows.size(), plan.logit_width());
  run_without_gil(plan, {batch, memory.caches, &sampling, nullptr}, memory, handover, looked_up, check_signals, pause);
  return nb::make_tuple(to_bytes(sampling.chosen), to_bytes(sampling.top), to_bytes(sampling.candidates));
}

// NumPy cannot export bfloat16, so the source comes as unsigned integers, with its format named.
void pack(Matrix& matrix, Device& device, int first_row, nb::ndarray<nb::ro, nb::ndim<2>, nb::device::cpu> source,
          Format format) {
  require(!traits(format).is_quantised() && 8 * source.itemsize() == size_t(traits(format).bits),
          "the source is not of the format named");
  const nb::gil_scoped_release released;
  matrix.pack(device, first_row, source.data(), format, source.shape(0), source.shape(1), source.stride(0),
              source.stride(1));
}

void repack(Matrix& matrix, Device& device, int first_row,
            nb::ndarray<const uint8_t, nb::ndim<2>, nb::device::cpu> source, bool paired_nibbles) {
  require(source.stride(1) == 1, "the bytes of a row must lie together");
  const nb::gil_scoped_release released;
  matrix.repack(device, first_row, source.data(), source.shape(0), source.shape(1), source.stride(0), paired_nibbles);
}

// Returns the fields of InputStatistics.
nb::tuple finish_observing(Matrix& matrix) {
  const InputStatistics statistics = matrix.finish_observing();
  return nb::make_tuple(to_numpy(statistics.squares, {statistics.squares.size()}), statistics.num_rows);
}

void set_input_factors(Matrix& matrix, Input<float> factors) {
  matrix.set_input_factors({factors.data(), factors.size()});
}

void add_update(Adapter& adapter, std::shared_ptr<Matrix> matrix, MatrixUse use, Input<float, 2> reducing,
                Input<float, 2> expanding, bool as_bf16) {
  require(reducing.shape(0) == expanding.shape(1), "the two halves of an update differ in rank");
  const nb::gil_scoped_release released;
  adapter.add(std::move(matrix), use, {reducing.data(), reducing.size()}, {expanding.data(), expanding.size()},
              as_bf16);
}

void set_input_order(Matrix& matrix, Input<int32_t> order) { matrix.set_input_order({order.data(), order.size()}); }

Output<const uint8_t> contents_of(const Arena& arena) { return {arena.contents().data(), {arena.contents().size()}}; }

bool map_file(Arena& arena, int descriptor) {
#ifdef _WIN32
  // Only Python's own C library knows what its descriptors stand for.
  const auto file = nb::cast<os::File>(nb::module_::import_("msvcrt").attr("get_osfhandle")(descriptor));
#else
  const os::File file = descriptor;
#endif
  const nb::gil_scoped_release released;
  return arena.map_file(file);
}

uint64_t checksum(const Arena& arena, Device& device) {
  const nb::gil_scoped_release released;
  return arena.checksum(device.pool);
}

template <class Byte>
using ByteRows = nb::ndarray<Byte, nb::ndim<2>, nb::device::cpu>;

template <class Byte, class Element>
EntryRows<Byte> entry_rows(const ByteRows<Element>& rows) {
  require(rows.size() == 0 || rows.stride(1) == 1, "the bytes of a row must lie together");
  return {reinterpret_cast<Byte*>(rows.data()), rows.shape(0), rows.shape(1), rows.stride(0)};
}

void read_entries(const Memory& memory, Device& device, const std::vector<int>& entries, ByteRows<uint8_t> rows) {
  const nb::gil_scoped_release released;
  memory.read_entries(device, entries, entry_rows<std::byte>(rows));
}

void write_entries(Memory& memory, Device& device, const std::vector<int>& entries, ByteRows<const uint8_t> rows) {
  const nb::gil_scoped_release released;
  memory.write_entries(device, entries, entry_rows<const std::byte>(rows));
}

// Calls `run`, and returns the fields of its Trace.
nb::tuple trace_jobs(nb::callable run) {
  Trace trace;
  run();
  trace.add_serial_time();
  const auto as_array = [](const auto& values) { return to_numpy(values, {values.size()}); };
  return nb::make_tuple(as_array(trace.num_items), as_array(trace.item_seconds), as_array(trace.serial_seconds));
}

void bind_formats(nb::module_& module) {
  nb::enum_<Format> formats(module, "Format");
  for (const FormatTraits& row : kFormats) formats.value(row.name, row.format);
  nb::class_<FormatTraits>(module, "FormatTraits")
      .def_ro("bits", &FormatTraits::bits)
      .def_prop_ro("is_quantised", &FormatTraits::is_quantised)
      .def_prop_ro("is_calibrated", &FormatTraits::is_calibrated)
      .def_ro("from_floats", &FormatTraits::from_floats)
      .def_ro("stored_block_bytes", &FormatTraits::stored_block_bytes)
      .def_ro("stored_block_groups", &FormatTraits::stored_block_groups);
  module.def("traits", &traits, "format"_a);
  module.attr("GROUP_SIZE") = kGroupSize;
  module.attr("PANEL_ROWS") = kPanelRows;
}

void bind_storage(nb::module_& module) {
  nb::class_<Device>(module, "Device")
      .def(nb::init<const std::string&, int>(), "isa"_a, "num_threads"_a)
      .def("bytes_read_per_second", &bytes_read_per_second)
      .def("seconds_per_barrier", &seconds_per_barrier)
      .def("multiply_adds_per_second", &multiply_adds_per_second, "format"_a);
  nb::class_<Arena>(module, "Arena")
      .def(nb::init<size_t>(), "num_bytes"_a)
      .def("contents", &contents_of, nb::rv_policy::reference_internal)
      .def("map_file", &map_file, "descriptor"_a)
      .def("clear", &Arena::clear)
      .def("checksum", &checksum, "device"_a);
  nb::class_<Matrix>(module, "Matrix")
      .def(nb::init<std::shared_ptr<Arena>, Format, int, int, bool, int>(), "arena"_a, "format"_a, "outputs"_a,
           "inputs"_a, "gated"_a, "first_group"_a = 0)
      .def_static("bytes_for", &Matrix::bytes_for, "format"_a, "outputs"_a, "inputs"_a, "gated"_a, "first_group"_a = 0)
      .def("replace_with", &Matrix::replace_with, "other"_a)
      .def("repack", &repack, "device"_a, "first_row"_a, "source"_a, "paired_nibbles"_a)
      .def("set_input_order", &set_input_order, "order"_a)
      .def("pack", &pack, "device"_a, "first_row"_a, "source"_a, "format"_a)
      .def("start_observing", &Matrix::start_observing)
      .def("finish_observing", &finish_observing)
      .def("set_input_factors", &set_input_factors, "factors"_a)
      .def(
          "unpack",
          [](const Matrix& matrix, Device& device) {
            return to_numpy(matrix.unpack(device), {size_t(matrix.view().rows()), size_t(matrix.view().inputs)});
          },
          "device"_a);
  nb::class_<Vector>(module, "Vector")
      .def(nb::init<int, bool>(), "outputs"_a, "gated"_a)
      .def(
          "write",
          [](Vector& vector, int first, Input<float> values) { vector.write(first, {values.data(), values.size()}); },
          "first"_a, "values"_a)
      .def("read", [](const Vector& vector) {
        const std::vector<float> values = vector.read();
        return to_numpy(values, {values.size()});
      });
  nb::enum_<MatrixUse>(module, "MatrixUse").value("product", MatrixUse::product).value("lookup", MatrixUse::lookup);
  nb::class_<Adapter>(module, "Adapter")
      .def(nb::init<>())
      .def("add", &add_update, "matrix"_a, "use"_a, "reducing"_a, "expanding"_a, "as_bf16"_a)
      .def_prop_ro("num_bytes", &Adapter::num_bytes);
  nb::enum_<CacheFormat>(module, "CacheFormat")
      .value("f32", CacheFormat::f32)
      .value("f16", CacheFormat::f16)
      .value("q8", CacheFormat::q8)
      .value("q8r", CacheFormat::q8r);
  nb::class_<Cache>(module, "Cache")
      .def(nb::init<CacheFormat, int, int, int, int>(), "format"_a, "num_slots"_a, "heads"_a, "head_size"_a,
           "window"_a = 0)
      .def_static("bytes_per_slot", &Cache::bytes_per_slot, "format"_a, "heads"_a, "head_size"_a)
      .def("copy", &Cache::copy, "from_slot"_a, "to_slot"_a, "count"_a);
  nb::class_<State>(module, "State").def(nb::init<int, size_t, bool>(), "num_slots"_a, "slot_floats"_a, "quantised"_a);
  nb::class_<Memory>(module, "Memory")
      .def(nb::init<decltype(Memory::caches), decltype(Memory::states), int, CacheFormat>(), "caches"_a, "states"_a,
           "block_size"_a, "scratch_format"_a = CacheFormat::f32)
      .def_rw("adapters", &Memory::adapters)
      .def_prop_ro("entry_bytes", &Memory::entry_bytes)
      .def("read_entries", &read_entries, "device"_a, "entries"_a, "rows"_a.noconvert())
      .def("write_entries", &write_entries, "device"_a, "entries"_a, "rows"_a.noconvert());
}

void bind_plan(nb::module_& module) {
  nb::class_<Profile>(module, "Profile")
      .def_ro("seconds", &Profile::seconds)
      .def_ro("multiply_adds", &Profile::multiply_adds)
      .def_ro("fewest_items", &Profile::fewest_items);
  using MaybeVector = std::shared_ptr<Vector>;
  nb::class_<Projection>(module, "Projection")
      .def(nb::init<std::shared_ptr<Matrix>, MaybeVector>(), "matrix"_a, "bias"_a.none());
  nb::class_<AttentionWeights>(module, "AttentionWeights")
      .def(nb::init<MaybeVector, MaybeVector, MaybeVector>(), "query_norm"_a.none(), "key_norm"_a.none(),
           "sinks"_a.none());
  nb::class_<AttentionOptions>(module, "AttentionOptions")
      .def(nb::init<float, float, bool, bool, float, int, bool, bool, int, bool>(), "norm_epsilon"_a, "norm_offset"_a,
           "value_norm"_a, "gated"_a, "query_scaling"_a, "query_scaling_period"_a, "hides_first"_a = false,
           "only_caches"_a = false, "rope_parts"_a = 1, "sees_whole_images"_a = false);
  nb::class_<UncachedAttention>(module, "UncachedAttention")
      .def(nb::init<int, int, bool, std::shared_ptr<Matrix>, std::vector<int>>(), "kv_heads"_a, "window"_a,
           "is_bidirectional"_a, "bias_table"_a.none(), "buckets"_a);
  nb::enum_<TableIndex>(module, "TableIndex")
      .value("id", TableIndex::id)
      .value("position", TableIndex::position)
      .value("token_type", TableIndex::token_type);
  nb::enum_<PoolingMode>(module, "PoolingMode")
      .value("first", PoolingMode::first)
      .value("last", PoolingMode::last)
      .value("mean", PoolingMode::mean)
      .value("max", PoolingMode::max)
      .value("mean_sqrt_length", PoolingMode::mean_sqrt_length)
      .value("weighted_mean", PoolingMode::weighted_mean);
  nb::class_<DeltaShape>(module, "DeltaShape")
      .def(nb::init<int, int, int, int, bool>(), "key_heads"_a, "value_heads"_a, "key_size"_a, "value_size"_a,
           "tiled"_a)
      .def("slot_floats", &DeltaShape::slot_floats, "taps"_a, "quantised"_a);
  nb::class_<DeltaWeights>(module, "DeltaWeights")
      .def(nb::init<std::shared_ptr<Matrix>, MaybeVector, MaybeVector, MaybeVector, float>(), "taps"_a, "log_rates"_a,
           "step_bias"_a, "norm"_a, "epsilon"_a);
  nb::class_<Team>(module, "Team").def(nb::init<int>(), "size"_a).def("abort", &Team::abort).def("reset", &Team::reset);
  nb::class_<Plan>(module, "Plan")
      .def(nb::init<std::shared_ptr<Device>, std::shared_ptr<Team>, int>(), "device"_a, "team"_a = nb::none(),
           "rank"_a = 0)
      .def("add_buffer", &Plan::add_buffer, "width"_a)
      .def("embed", &Plan::embed, "table"_a, "index"_a, "first_id"_a, "num_ids"_a, "scale"_a, "output"_a)
      .def("add_norm", &Plan::add_norm, "input"_a, "residual"_a.none(), "weight"_a, "bias"_a.none(), "epsilon"_a,
           "weight_offset"_a, "centered"_a, "output"_a, "sum"_a)
      .def("linear", &Plan::linear, "input"_a, "matrices"_a, "bias"_a.none(), "activation"_a, "output"_a)
      .def("experts", &Plan::experts, "input"_a, "logits"_a, "ups"_a, "downs"_a, "activation"_a, "top_k"_a,
           "normalise"_a, "scales"_a.none(), "output"_a)
      .def("rotation", &Plan::rotation, "frequencies"_a, "axes"_a, "magnitude"_a, "output"_a)
      .def("attention", &Plan::attention, "qkv"_a, "rotation"_a.none(), "cache"_a, "heads"_a, "scale"_a, "weights"_a,
           "options"_a, "output"_a)
      .def("uncached_attention", &Plan::uncached_attention, "qkv"_a, "rotation"_a.none(), "layer"_a, "heads"_a,
           "scale"_a, "weights"_a, "options"_a, "output"_a)
      .def("gated_convolution", &Plan::gated_convolution, "input"_a, "taps"_a, "bias"_a.none(), "state"_a, "output"_a)
      .def("gated_delta", &Plan::gated_delta, "projected"_a, "gates"_a, "shape"_a, "weights"_a, "state"_a, "output"_a)
      .def("shift", &Plan::shift, "input"_a, "state"_a, "output"_a)
      .def("add", &Plan::add, "first"_a, "second"_a, "output"_a)
      .def("multiply_rows", &Plan::multiply_rows, "input"_a, "factors"_a, "output"_a)
      .def("scale", &Plan::scale, "input"_a, "factor"_a, "learnt"_a.none(), "output"_a)
      .def("activate", &Plan::activate, "input"_a, "activation"_a, "output"_a)
      .def("clamp", &Plan::clamp, "input"_a, "low"_a, "high"_a, "output"_a)
      .def("broadcast", &Plan::broadcast, "values"_a, "output"_a)
      .def("place_vectors", &Plan::place_vectors, "input"_a.none(), "scale"_a, "output"_a)
      .def("blend", &Plan::blend, "table"_a, "output"_a)
      .def("join_rows", &Plan::join_rows, "input"_a, "output"_a)
      .def("take_columns", &Plan::take_columns, "input"_a, "first"_a, "output"_a)
      .def("join_columns", &Plan::join_columns, "first"_a, "second"_a, "output"_a)
      .def("take_looked_up", &Plan::take_looked_up, "output"_a)
      .def("all_reduce", &Plan::all_reduce, "input"_a, "output"_a)
      .def("gather", &Plan::gather, "input"_a, "output"_a.none())
      .def("hand_over", &Plan::hand_over, "part"_a, "buffer"_a, "sending"_a)
      .def("start_tail", &Plan::start_tail, "buffers"_a)
      .def("take_rows", &Plan::take_rows, "input"_a, "output"_a)
      .def("pool_rows", &Plan::pool_rows, "input"_a, "mode"_a, "output"_a)
      .def("sample", &Plan::sample, "logits"_a)
      .def("run_to_logits", &run_to_logits, "inputs"_a, "memory"_a, "check_signals"_a, "handover"_a = nb::none(),
           "looked_up"_a = nb::none(), "pause"_a = nb::none())
      .def("run_to_tokens", &run_to_tokens, "inputs"_a, "memory"_a, "check_signals"_a, "handover"_a = nb::none(),
           "looked_up"_a = nb::none(), "pause"_a = nb::none())
      .def("attention_received",
           [](Plan& plan) {
             const std::vector<int64_t> totals = plan.attention_received();
             return to_numpy(totals, {totals.size()});
           })
      .def("profile", &Plan::profile);
}

}  // namespace
}  // namespace treadle

NB_MODULE(_native, module) {
  using namespace treadle;
  // An engine that lives until the interpreter exits is no leak.
  nb::set_leak_warnings(false);
  bind_formats(module);
  nb::enum_<Activation>(module, "Activation")
      .value("none", Activation::none)
      .value("silu", Activation::silu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("clamped_swiglu", Activation::clamped_swiglu)
      .value("sigmoid", Activation::sigmoid)
      .value("tanh", Activation::tanh)
      .value("gelu", Activation::gelu)
      .value("relu", Activation::relu);
  module.def("supported_isas", &supported_isas);
  module.def("trace_jobs", &trace_jobs, "run"_a);
  module.attr("GROUP_THREADS") = Pool::kGroupThreads;
  bind_storage(module);
  bind_plan(module);
  bind_bpe(module);
}
