#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "program.h"

namespace py = pybind11;
using FloatArray = py::array_t<float, py::array::c_style | py::array::forcecast>;
using ByteArray = py::array_t<uint8_t, py::array::c_style>;
using HalfArray = py::array_t<uint16_t, py::array::c_style>;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

namespace {

std::vector<float> to_vector(const FloatArray& array) { return {array.data(), array.data() + array.size()}; }

// From Python's Norm, or None.
Norm to_norm(const py::object& norm) {
  if (norm.is_none()) return {};
  return {to_vector(norm.attr("gain").cast<FloatArray>()), norm.attr("epsilon").cast<float>()};
}

std::vector<float> to_floats(const py::object& values) {
  return values.is_none() ? std::vector<float>() : to_vector(values.cast<FloatArray>());
}

AttentionSpec to_attention_spec(const py::object& spec) {
  const int64_t window = spec.attr("window").cast<std::optional<int64_t>>().value_or(kNoWindow);
  return {spec.attr("layer").cast<int>(),
          static_cast<int>(std::min<int64_t>(window, kNoWindow)),
          to_norm(spec.attr("query_norm")),
          to_norm(spec.attr("key_norm")),
          spec.attr("scale").cast<std::optional<float>>().value_or(0),
          to_floats(spec.attr("sinks")),
          spec.attr("sampled_only").cast<bool>(),
          to_norm(spec.attr("value_norm")),
          spec.attr("shares_kv").cast<bool>(),
          to_floats(spec.attr("query_means"))};
}

Experts to_experts(const py::object& experts) {
  using Weights = std::vector<Program::WeightHandle>;
  const py::object routing = experts.attr("routing");
  const auto [limit, alpha] =
      experts.attr("clamp").cast<std::optional<std::pair<float, float>>>().value_or(std::pair{0.f, 1.f});
  return {{routing.attr("top_k").cast<int>(), routing.attr("normalised").cast<bool>(),
           routing.attr("sigmoid").cast<bool>(), routing.attr("groups").cast<int>(),
           routing.attr("kept_groups").cast<int>(), routing.attr("scale").cast<float>(),
           to_floats(experts.attr("choice_bias"))},
          {limit, alpha, experts.attr("gelu").cast<bool>()},
          experts.attr("router").cast<Program::WeightHandle>(),
          experts.attr("gate_ups").cast<Weights>(),
          experts.attr("downs").cast<Weights>(),
          to_norm(experts.attr("router_norm")),
          experts.attr("apart").cast<bool>()};
}

// Copies a Python object's field to the member of that name. The name is made once, since steps use this.
#define READ(from, to, field)                                          \
  do {                                                                 \
    static const py::handle name = PyUnicode_InternFromString(#field); \
    (to).field = (from).attr(name).cast<decltype((to).field)>();       \
  } while (false)

CacheSpec to_cache_spec(KvFormat format, const py::object& cache) {
  CacheSpec spec = {format};
  READ(cache, spec, causal);
  READ(cache, spec, slots);
  READ(cache, spec, drafts);
  for (const py::handle from : cache.attr("groups")) {
    CacheGroup& group = spec.groups.emplace_back();
    READ(from, group, heads);
    READ(from, group, kv_heads);
    READ(from, group, head_dim);
    READ(from, group, pages);
    READ(from, group, latent);
    READ(from, group, layers);
    group.rotary = to_floats(from.attr("rotary"));
    group.long_rotary = to_floats(from.attr("long_rotary"));
    group.table = from.attr("table").cast<std::optional<int>>().value_or(spec.groups.size() - 1);
  }
  return spec;
}

DeltaNetSpec to_delta_net_spec(const py::object& from) {
  DeltaNetSpec spec;
  READ(from, spec, key_heads);
  READ(from, spec, heads);
  READ(from, spec, key_dim);
  READ(from, spec, value_dim);
  spec.filters = to_floats(from.attr("filters"));
  spec.rates = to_floats(from.attr("rates"));
  spec.norm = to_norm(from.attr("norm"));
  return spec;
}

void read_chunk(py::handle from, ChunkRequest& chunk) {
  READ(from, chunk, tokens);
  READ(from, chunk, start);
  READ(from, chunk, tables);
  READ(from, chunk, samples);
  READ(from, chunk, bans_eos);
  static const py::handle slots = PyUnicode_InternFromString("slots");
  if (const py::object held = from.attr(slots); !held.is_none()) {
    READ(held, chunk.slots, own);
    READ(held, chunk.slots, source);
    READ(held, chunk.slots, saves);
    READ(held, chunk.slots, drafted);
  }
  READ(from, chunk, long_rope);
  READ(from, chunk, logprobs);
  READ(from, chunk, scored);
  static const py::handle states = PyUnicode_InternFromString("states");
  chunk.states = to_floats(from.attr(states));
  static const py::handle sampling = PyUnicode_InternFromString("sampling"),
                          mask = PyUnicode_InternFromString("mask");
  for (const py::handle row : from.attr(sampling)) {
    SamplingParams& params = chunk.sampling.emplace_back();
    READ(row, params, temperature);
    READ(row, params, top_k);
    READ(row, params, top_p);
    READ(row, params, penalty);
    READ(row, params, uniform);
    READ(row, params, min_p);
    READ(row, params, presence);
    READ(row, params, frequency);
    READ(row, params, prompt_length);
    READ(row, params, bias);
    if (const py::object words = row.attr(mask); !words.is_none()) {
      const auto array = words.cast<py::array_t<int32_t, py::array::c_style | py::array::forcecast>>();
      params.mask.emplace(array.data(), array.data() + array.size());
    }
  }
}

std::vector<int> run(Program& program, const py::sequence& chunks) {
  std::vector<ChunkRequest> requests(chunks.size());
  for (size_t at = 0; at < requests.size(); ++at) read_chunk(py::object(chunks[at]), requests[at]);
  py::gil_scoped_release without_gil;
  return program.run(requests);
}

std::shared_ptr<Machine> new_machine(const std::string& name, int threads) {
  require(threads > 0, "threads must be positive");
  for (const Isa* isa : supported_isas())
    if (name == isa->name) return std::make_shared<Machine>(*isa, threads);
  throw std::invalid_argument("this processor lacks the instruction set " + name);
}

// Calls `pack` without the GIL, and then gives the channels their bias and factor.
template <class Pack>
void pack_channels(Machine& machine, const Weight& weight, const std::vector<int>& channels,
                   const FloatArray& bias, float factor, const Pack& pack) {
  require(machine.owns(weight) && weight.starts.empty(),
          "the weight belongs to another instruction set, or is squeezed already");
  require(static_cast<size_t>(bias.size()) == channels.size(), "pack takes a bias for each channel");
  for (int channel : channels)
    require(channel >= 0 && channel < weight.channels, "a channel lies outside the weight");
  py::gil_scoped_release without_gil;
  std::lock_guard<std::mutex> lock(machine.busy);
  pack();
  for (size_t row = 0; row < channels.size(); ++row) {
    weight.bias[channels[row]] = bias.data()[row] * factor;
    weight.scales[channels[row]] *= factor;
  }
}

// From None, or a value for each of `count` columns or channels.
std::vector<float> to_floats(const py::object& values, size_t count) {
  std::vector<float> floats = to_floats(values);
  require(floats.empty() || floats.size() == count, "each column or channel needs a value");
  return floats;
}

void set_columns(Weight& weight, const py::object& centre, const py::object& input_scales) {
  weight.centre = to_floats(centre, weight.width);
  weight.input_scales = to_floats(input_scales, weight.width);
}

bool pack_piece(Machine& machine, Weight& weight, const std::vector<int>& channels, const FloatArray& bias,
                float factor, const py::array& values, const std::optional<FloatArray>& scales_and_zeros,
                const Piece& piece) {
  const auto rows = static_cast<py::ssize_t>(channels.size());
  require(weight.format->pack, "MXFP4 is packed from a checkpoint's own bytes");
  require(values.ndim() == 2 && values.shape(0) == rows && values.shape(1) == weight.width,
          "pack takes a row of the weight's width for each channel");
  const int count = weight.format->group_bytes ? weight.groups() : 1;
  require(!scales_and_zeros || scales_and_zeros->size() == 2 * rows * count,
          "pack takes a scale and a zero for each group");
  const auto* stored =
      scales_and_zeros ? reinterpret_cast<const ScaleAndZero*>(scales_and_zeros->data()) : nullptr;
  bool packed;
  pack_channels(machine, weight, channels, bias, factor,
                [&] { packed = machine.pack(weight, piece, channels, stored, count); });
  return packed;
}

void pack(Machine& machine, Weight& weight, const std::vector<int>& channels, const FloatArray& bias,
          float factor, const FloatArray& values, const std::optional<FloatArray>& scales_and_zeros) {
  pack_piece(machine, weight, channels, bias, factor, values, scales_and_zeros, {values.data()});
}

bool pack_bfloat16(Machine& machine, Weight& weight, const std::vector<int>& channels, const FloatArray& bias,
                   float factor, const HalfArray& values, const std::optional<FloatArray>& scales_and_zeros,
                   const py::object& centre, const py::object& columns, const py::object& factors) {
  return pack_piece(
      machine, weight, channels, bias, factor, values, scales_and_zeros,
      {nullptr, static_cast<const char*>(values.py::array::data()), to_floats(centre, weight.width),
       to_floats(columns, weight.width), to_floats(factors, channels.size())});
}

void pack_mxfp4(Machine& machine, const Weight& weight, const std::vector<int>& channels,
                const FloatArray& bias, float factor, const ByteArray& pairs, const ByteArray& exponents) {
  const auto values = static_cast<py::ssize_t>(channels.size()) * weight.width;
  require(!weight.format->pack && weight.width % kMxGroup == 0 && pairs.size() * 2 == values &&
              exponents.size() * kMxGroup == values,
          "MXFP4 takes whole groups of values, each with its exponent");
  pack_channels(machine, weight, channels, bias, factor,
                [&] { machine.pack_mxfp4(weight, pairs.data(), exponents.data(), channels); });
}

// The fields of Python's Rounding. This processor need not run the instruction set.
std::optional<py::dict> rounding(const std::string& isa_name, const std::string& format_name) {
  using namespace py::literals;
  std::vector<int> percents;
  for (int each = kMostTwentieths; each >= kLeastTwentieths; --each) percents.push_back(5 * each);
  for (const Isa* isa : compiled_isas())
    for (const WeightFormats& formats : {isa->formats, isa->winograd_formats})
      if (const WeightFormat* format = isa_name == isa->name ? formats.find(format_name) : nullptr)
        return py::dict("rotation"_a = kMostRotation, "int4_scales"_a = percents,
                        "input_bits"_a = format->input_bits, "input_group"_a = format->input_group,
                        "short_sums"_a = isa->short_sums);
  return {};
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  module.attr("PAGE_TOKENS") = kPageTokens;
  module.def("supported_isas", [] {
    std::vector<std::string> names;
    for (const Isa* isa : supported_isas()) names.push_back(isa->name);
    return names;
  });

  module.def("rounding", &rounding);
  module.def("amx_obstacle", &amx_obstacle);

  py::enum_<KvFormat>(module, "KvFormat")
      .value("float32", KvFormat::float32)
      .value("bfloat16", KvFormat::bfloat16)
      .value("int8", KvFormat::int8);

  module.def("head_page_bytes", &head_page_bytes);
  module.def("head_state_bytes", [](int key_dim, int value_dim, int drafts) {
    return StateLayout(key_dim, value_dim, drafts).size() * sizeof(float);
  });

  py::class_<Weight, Program::WeightHandle>(module, "Weight")
      .def_property_readonly("bytes", &Weight::bytes)
      .def("set_columns", &set_columns)
      .def_readwrite("for_sampling", &Weight::for_sampling);

  py::class_<Norm>(module, "Norm").def(py::init(&to_norm));
  py::class_<AttentionSpec>(module, "AttentionSpec").def(py::init(&to_attention_spec));
  py::class_<DeltaNetSpec>(module, "DeltaNetSpec").def(py::init(&to_delta_net_spec));
  py::class_<Experts>(module, "Experts").def(py::init(&to_experts));
  py::class_<Activations, Program::Handle>(module, "Activations");

  py::class_<Machine, std::shared_ptr<Machine>>(module, "Machine")
      .def(py::init(&new_machine))
      .def("panel",
           [](const Machine& machine, const std::string& name) { return machine.format(name).panel; })
      .def_property_readonly("short_sums", [](const Machine& machine) { return machine.isa.short_sums; })
      .def_readwrite("winograd", &Machine::winograd)
      .def("interleave", [](Machine& machine, std::vector<int> nodes) { machine.arena.nodes = nodes; })
      .def("new_weight", &Machine::new_weight)
      .def("pack", &pack)
      .def("pack_bfloat16", &pack_bfloat16)
      .def("pack_mxfp4", &pack_mxfp4)
      .def("has_trellis", &Machine::has_trellis)
      .def("expands_sparse", &Machine::expands_sparse)
      .def("gathers_sparse", &Machine::gathers_sparse)
      .def("squeeze", &Machine::squeeze, WithoutGil())
      .def("peak_operations", &Machine::peak_operations)
      .def("peak_bandwidth", &Machine::peak_bandwidth);

  py::class_<Program>(module, "Program")
      .def(py::init(
               [](std::shared_ptr<Machine> machine, int max_rows, KvFormat format, const py::object& cache) {
                 return std::make_unique<Program>(machine, max_rows, to_cache_spec(format, cache));
               }),
           py::arg("machine").none(false), py::arg("max_rows"), py::arg("kv_format"), py::arg("cache"))
      .def("embed", &Program::embed, py::arg("table").none(false), py::arg("offset"), py::arg("scale"))
      .def("given_states", &Program::given_states)
      .def("join", &Program::join)
      .def("linear", &Program::linear, py::arg("input").none(false), py::arg("weight").none(false),
           py::arg("norm"))
      .def("gated_linear", &Program::gated_linear, py::arg("input").none(false),
           py::arg("weight").none(false), py::arg("norm"), py::arg("gelu"))
      .def("add_normed", &Program::add_normed)
      .def("gelu_gate", &Program::gelu_gate)
      .def("columns", &Program::columns)
      .def("add_linear", &Program::add_linear, py::arg("residual").none(false), py::arg("input").none(false),
           py::arg("weight").none(false))
      .def("add_experts", &Program::add_experts, py::arg("residual").none(false), py::arg("experts"),
           py::arg("norm"))
      .def("head_linear", &Program::head_linear, py::arg("input").none(false), py::arg("weights"))
      .def("latent_attention", &Program::latent_attention, py::arg("queries").none(false),
           py::arg("rotary_queries").none(false), py::arg("kv").none(false), py::arg("spec"))
      .def("sample_linear", &Program::sample_linear, py::arg("input").none(false),
           py::arg("weight").none(false), py::arg("norm"), py::arg("banned"), py::arg("offset"),
           py::arg("cap"))
      .def("logits", &Program::logits, py::arg("input").none(false), py::arg("weight").none(false),
           py::arg("norm"), py::arg("offset"), py::arg("cap"))
      .def("logprobs", &Program::logprobs)
      .def("attention", &Program::attention, py::arg("qkv").none(false), py::arg("spec"))
      .def("write_kv", &Program::write_kv, py::arg("kv").none(false), py::arg("other"), py::arg("spec"),
           py::keep_alive<1, 3>())
      .def("delta_net", &Program::delta_net, py::arg("qkvz").none(false), py::arg("gates").none(false),
           py::arg("spec"))
      .def("sigmoid_gate", &Program::sigmoid_gate, py::arg("input").none(false), py::arg("gates").none(false))
      .def("sampled_rows", &Program::sampled_rows, py::arg("input").none(false))
      .def("commit_pages", &Program::commit_pages, WithoutGil())
      .def("run", &run)
      .def(
          "read",
          [](const Program& program, const Program::Handle& activations) {
            const py::ssize_t count = program.rows_held(activations), size = sizeof(float);
            const Rows& rows = activations->rows;
            return FloatArray({count, py::ssize_t{rows.width}}, {rows.stride * size, size}, rows.data);
          },
          "A copy of these activations as the last step left them.")
      .def("timeline", &Program::timeline)
      .def("costs", [](const Program& program) {
        std::map<std::string, std::pair<double, int>> costs;
        for (const auto& [name, cost] : program.costs()) costs[name] = {cost.seconds, cost.tasks};
        return costs;
      });
}
