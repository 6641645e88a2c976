#include "fusemm/program.h"

#include <algorithm>
#include <bit>
#include <ranges>
#include <utility>

#include "compiler/explain/explain.h"
#include "compiler/kernels.h"
#include "compiler/memory.h"
#include "compiler/schedule.h"
#include "compiler/tokens.h"
#include "compiler/units.h"
#include "cuda/context.h"
#include "cuda/device.h"
#include "host/memory.h"
#include "ir/layout.h"
#include "ir/public.h"
#include "passes/packing/unpack.h"
#include "support/text.h"

namespace fusemm {

using compiler::Memory;

struct PackedWeights::Impl {
  std::vector<compiler::PackedBlock> blocks;  // By weight.

  static std::span<const compiler::PackedBlock> blocks_of(const PackedWeights& weights) {
    return weights.impl_ ? weights.impl_->blocks : std::span<const compiler::PackedBlock>();
  }
};

struct Program::Impl {
  Device device = Device::Cpu;
  cuda::Home home;
  std::vector<BufferSpec> parameters;
  std::vector<BufferSpec> results;
  int64_t tokens = 0;
  Explanation explanation;
  compiler::Schedule prepare;
  compiler::Schedule steps;
  Memory literals;
  std::shared_ptr<const compiler::StaticLayout> layout;  // Handles share it, and may outlive the program.
  compiler::Platform platform;
  plan::Plan packing;  // Without the run steps.
};

struct Workspace::Impl {
  Memory workspace;
  Memory state;
};

namespace {

std::vector<BufferSpec> specs_of(const std::vector<TensorType>& types, const std::vector<Layout>& layouts) {
  std::vector<BufferSpec> specs;
  for (std::size_t i = 0; i < types.size(); ++i) {
    specs.push_back({types[i], layouts[i], static_cast<std::size_t>(host::memory_bytes(types[i], layouts[i]))});
  }
  return specs;
}

Memory upload_literals(const plan::Plan& plan, const compiler::StaticLayout& layout, Device device) {
  Memory literals(device, layout.literal_bytes);
  for (std::size_t id = 0; id < plan.buffers.size(); ++id) {
    const plan::Buffer& buffer = plan.buffers[id];
    if (buffer.role == plan::Buffer::Role::Literal)
      literals.write(host::to_memory(*buffer.literal), layout.offsets[id]);
  }
  return literals;
}

int64_t alignment_of(const void* pointer) {
  return int64_t{1} << std::min(62, std::countr_zero(reinterpret_cast<std::uintptr_t>(pointer)));
}

void check_count(std::string_view action, std::size_t given, std::size_t expected, std::string_view noun) {
  if (given == expected) return;
  fail("{}: the program has {}, but {} came", action, compiler::count_text(static_cast<int64_t>(expected), noun),
       given);
}

/// Checks the pointers of the constants, or else of all the others.
template <class Pointer>
void check_buffers(std::string_view action, std::string_view noun, std::span<Pointer> pointers,
                   const std::vector<BufferSpec>& specs, bool constants) {
  check_count(action, pointers.size(), specs.size(), noun);
  for (std::size_t i = 0; i < specs.size(); ++i) {
    const BufferSpec& spec = specs[i];
    if (spec.constant != constants || spec.bytes == 0) continue;
    if (pointers[i] == nullptr) fail("{}: {} {} ({}) is null", action, noun, i, to_string(spec.type));
    const int64_t alignment = alignment_of(pointers[i]);
    if (alignment >= spec.layout.alignment) continue;
    const bool holds_elements = alignment >= ir::bytes_of(spec.type.dtype, 1);
    fail("{}: the address of {} {} ({}) is a multiple of only {}, and its layout promises {}; {}", action, noun, i,
         to_string(spec.type), alignment, spec.layout.alignment,
         holds_elements ? format("declare it with Layout{{.alignment = {}}}", alignment)
                        : "it must at least be a multiple of the element's size");
  }
}

void check_block(std::string_view name, const void* pointer, std::size_t given, std::size_t needed) {
  if (needed == 0) return;
  if (given < needed) fail("run: the {} has {} bytes, and the program needs {}", name, given, needed);
  if (pointer == nullptr) fail("run: the {} is null, and the program needs {} bytes", name, needed);
  if (alignment_of(pointer) < compiler::kAlignment) {
    fail("run: the address of the {} must be a multiple of {}", name, compiler::kAlignment);
  }
}

void check_tokens(std::optional<int64_t> given, int64_t most) {
  if (!given) return;
  if (most == 0)
    fail("run: the context sets tokens to {}, but this program runs only whole; its tokens() is 0", *given);
  if (*given < 1 || *given > most)
    fail("run: the context sets tokens to {}, and the program takes 1 to {}", *given, most);
}

bool is_read(const std::vector<plan::Step>& prepare, plan::BufferId buffer) {
  const auto loads_it = [&](const plan::Value& value) {
    return value.kind == plan::Value::Kind::Load && value.access.buffer == buffer;
  };
  return std::ranges::any_of(prepare, [&](const plan::Step& step) {
    return std::ranges::any_of(std::get<plan::Map>(step.work).body.values, loads_it);
  });
}

// The first weight that `blocks` hold in another form. A weight of no bytes takes any.
std::optional<std::size_t> first_misfit(std::span<const WeightSpec> weights,
                                        std::span<const compiler::PackedBlock> blocks) {
  for (std::size_t i = 0; i < weights.size(); ++i) {
    if (weights[i].packed_bytes == 0) continue;
    if (blocks.size() != weights.size() || !blocks[i].spec || blocks[i].spec->packing != weights[i].packing) return i;
  }
  return std::nullopt;
}

}  // namespace

std::vector<std::byte> BufferSpec::encode(const Tensor& tensor) const {
  if (tensor.type() != type)
    fail("the tensor is {}, and the buffer holds {}", to_string(tensor.type()), to_string(type));
  ir::check_codes(tensor, "the tensor");
  std::vector<std::byte> memory = host::to_memory(tensor, layout);
  if (ir::may_overlap(type.shape, layout.strides) && decode(memory) != tensor) {
    fail("the strides [{}] put different elements of a {} tensor in the same place", join(layout.strides, ","),
         to_string(type));
  }
  return memory;
}

Tensor BufferSpec::decode(std::span<const std::byte> buffer) const {
  if (buffer.size() < bytes) fail("the buffer has {} bytes, and {} needs {}", buffer.size(), to_string(type), bytes);
  return host::from_memory(type, layout, buffer);
}

PackedWeights::PackedWeights(std::span<const PackedWeights> each) : impl_(std::make_shared<Impl>()) {
  for (const PackedWeights& weights : each) {
    if (!weights.impl_) impl_->blocks.emplace_back();
    std::ranges::copy(Impl::blocks_of(weights), std::back_inserter(impl_->blocks));
  }
}

std::size_t PackedWeights::bytes() const {
  std::size_t sum = 0;
  for (const compiler::PackedBlock& block : Impl::blocks_of(*this)) sum += block.spec ? block.spec->packed_bytes : 0;
  return sum;
}

Program compile(const Graph& graph, const Options& options) {
  compiler::Lowering lowering = compiler::lower(ir_of(graph), options, compiler::platform_to_run_on(options));
  const std::vector<plan::Launcher> launchers = compiler::load_best_candidates(lowering);
  const auto layout = std::make_shared<const compiler::StaticLayout>(lowering);
  const compiler::Tokens tokens = compiler::tokens_of(lowering);
  Program::Impl impl{.device = lowering.platform.device(),
                     .home = lowering.platform.target.is_cpu() ? cuda::Home() : cuda::Home::current(),
                     .parameters = specs_of(graph.parameter_types(), graph.parameter_layouts()),
                     .results = specs_of(graph.result_types(), graph.result_layouts()),
                     .tokens = tokens.count,
                     .explanation = compiler::explanation_of(lowering),
                     .prepare = {lowering, lowering.prepare, launchers, *layout},
                     .steps = {lowering, lowering.steps, launchers, *layout, tokens.rows_per_token},
                     .literals = upload_literals(lowering.plan, *layout, lowering.platform.device()),
                     .layout = layout,
                     .platform = lowering.platform,
                     .packing = {lowering.plan.buffers, lowering.plan.prepare}};
  for (const int index : std::views::join(lowering.weights)) impl.parameters[index].constant = true;
  for (const int index : tokens.parameters) impl.parameters[index].by_token = true;
  for (const plan::Buffer& buffer : lowering.plan.buffers) {
    if (buffer.role != plan::Buffer::Role::Result) continue;
    impl.results[buffer.index].updates = buffer.updates;
    impl.results[buffer.index].by_token = tokens.count != 0 && !buffer.updates;
  }
  return Program(std::make_shared<const Program::Impl>(std::move(impl)));
}

Device Program::device() const { return impl_->device; }
const std::vector<BufferSpec>& Program::parameters() const { return impl_->parameters; }
const std::vector<BufferSpec>& Program::results() const { return impl_->results; }
std::size_t Program::workspace_bytes() const { return impl_->steps.workspace_bytes(); }
std::size_t Program::state_bytes() const { return impl_->steps.state_bytes(); }
int64_t Program::tokens() const { return impl_->tokens; }
const Explanation& Program::explanation() const { return impl_->explanation; }

const std::vector<WeightSpec>& Program::weights() const { return impl_->layout->weights; }
std::size_t Program::packed_bytes() const { return impl_->layout->whole.packed_bytes; }
const std::string& Program::packing() const { return impl_->layout->whole.packing; }

PackedWeights Program::pack(std::span<const void* const> inputs, void* stream) const {
  const cuda::ContextScope scope = impl_->home.enter();
  const Memory memory(device(), packed_bytes());
  PackedWeights weights = pack_into(inputs, memory.data(), stream);
  if (weights.impl_) weights.impl_->blocks.front().owned = memory;
  return weights;
}

PackedWeights Program::pack_into(std::span<const void* const> inputs, void* memory, void* stream) const {
  check_buffers("pack", "parameter", inputs, parameters(), /*constants=*/true);
  if (packed_bytes() == 0) return {};
  const cuda::ContextScope scope = impl_->home.enter();
  if (device() == Device::Cuda && cuda::is_capturing(stream)) {
    fail("pack: the stream is being captured; pack the weights before the capture begins");
  }
  PackedWeights weights = adopt(memory);
  std::byte* const packed = static_cast<std::byte*>(memory);
  // An allocator that follows the stream may hand out memory that earlier work still uses.
  compiler::synchronize(device(), stream);
  if (device() == Device::Cuda) {
    cuda::fill(packed, {}, packed_bytes());
  } else {
    std::fill_n(packed, packed_bytes(), std::byte{});
  }
  const Memory workspace(device(), impl_->prepare.workspace_bytes());
  const Memory state = compiler::filled_memory(device(), impl_->prepare.state_bytes(), {});
  impl_->prepare.enqueue({.inputs = inputs,
                          .workspace = workspace.data(),
                          .packed = weights.impl_->blocks,
                          .literals = impl_->literals.data(),
                          .state = state.data(),
                          .stream = stream});
  compiler::synchronize(device(), stream);
  return weights;
}

PackedWeights Program::adopt(const void* memory) const {
  std::vector<const void*> each;
  for (auto address = reinterpret_cast<std::uintptr_t>(memory); const WeightSpec& weight : weights()) {
    each.push_back(reinterpret_cast<const void*>(std::exchange(address, address + weight.packed_bytes)));
  }
  return adopt(each);
}

PackedWeights Program::adopt(std::span<const void* const> memory) const {
  check_count("adopt", memory.size(), weights().size(), "weight");
  PackedWeights handle;
  if (packed_bytes() == 0) return handle;
  handle.impl_ = std::make_shared<PackedWeights::Impl>();
  std::vector<compiler::PackedBlock>& blocks = handle.impl_->blocks;
  const int64_t needed = device() == Device::Cuda ? compiler::kAlignment : 16;
  for (const WeightSpec& spec : weights()) {
    void* const data = spec.packed_bytes == 0 ? nullptr : const_cast<void*>(memory[blocks.size()]);
    if (spec.packed_bytes != 0 && !data) fail("the memory for {} bytes of packed weights is null", spec.packed_bytes);
    if (alignment_of(data) < needed) fail("the address of packed weights must be a multiple of {}", needed);
    blocks.push_back({{impl_->layout, &spec}, static_cast<std::byte*>(data)});
  }
  return handle;
}

Tensor Program::unpack(const PackedWeights& weights, int parameter, void* stream) const {
  if (parameter < 0 || parameter >= std::ssize(parameters()) || !parameters()[parameter].constant) {
    fail("unpack: parameter {} is not one of the program's constants", parameter);
  }
  if (!accepts(weights)) fail("unpack: the weights are not those that this program packs");
  const BufferSpec& spec = parameters()[parameter];
  if (spec.bytes == 0) return Tensor(spec.type);
  const auto refuse = [&](std::string_view cause) {
    fail("unpack: parameter {} ({}) cannot be restored: {}", parameter, to_string(spec.type), cause);
  };
  std::optional<plan::Plan> inverse = passes::unpacking(impl_->packing, parameter);
  if (!inverse && !is_read(impl_->packing.prepare, parameter)) {
    refuse(
        "this program does not pack it, as no element of a result depends on it; use one that does, such as the "
        "same layer with at least one token");
  }
  if (!inverse) refuse("packing keeps only what is computed from it");

  const cuda::ContextScope scope = impl_->home.enter();
  compiler::Lowering lowering = compiler::lower(*std::move(inverse), impl_->platform);
  const std::vector<plan::Launcher> launchers = compiler::load_best_candidates(lowering);
  const compiler::Schedule schedule(lowering, lowering.steps, launchers, *impl_->layout);
  const auto restore_over = [&](std::byte filler) {
    const Memory result = compiler::filled_memory(device(), spec.bytes, filler, spec.layout.alignment);
    const Memory workspace = compiler::filled_memory(device(), schedule.workspace_bytes(), filler);
    schedule.enqueue({.outputs = std::array<void*, 1>{result.data()},
                      .workspace = workspace.data(),
                      .packed = weights.impl_->blocks,
                      .literals = impl_->literals.data(),
                      .stream = stream});
    compiler::synchronize(device(), stream);
    return spec.decode(result.read());
  };
  // Which elements were kept may depend on the values of indices, so only running can tell.
  Tensor tensor = restore_over(std::byte{0});
  if (tensor != restore_over(compiler::kPoison)) refuse("the program uses only a part of it");
  return tensor;
}

bool Program::accepts(const PackedWeights& weights) const {
  return !first_misfit(this->weights(), PackedWeights::Impl::blocks_of(weights));
}

void Program::run(std::span<const void* const> inputs, std::span<void* const> outputs,
                  const RunContext& context) const {
  check_buffers("run", "parameter", inputs, parameters(), /*constants=*/false);
  check_buffers("run", "result", outputs, results(), /*constants=*/false);
  check_block("workspace", context.workspace, context.workspace_bytes, workspace_bytes());
  check_block("state", context.state, context.state_bytes, state_bytes());
  check_tokens(context.tokens, tokens());
  const std::span<const compiler::PackedBlock> blocks = PackedWeights::Impl::blocks_of(context.weights);
  if (const std::optional<std::size_t> misfit = first_misfit(weights(), blocks)) {
    if (blocks.empty()) fail("run: the program has constants; give it the weights that Program::pack returns");
    check_count("run", blocks.size(), weights().size(), "weight");
    if (!blocks[*misfit].spec) fail("run: the handle of weight {} is empty", *misfit);
    fail("run: weight {} was packed by a program with another target, or other constants, shapes or layouts", *misfit);
  }
  const cuda::ContextScope scope = impl_->home.enter();
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const std::optional<int> updated = results()[i].updates;
    if (!updated || outputs[i] == inputs[*updated]) continue;
    compiler::enqueue_copy(device(), outputs[i], inputs[*updated], results()[i].bytes, context.stream);
  }
  impl_->steps.enqueue({.inputs = inputs,
                        .outputs = outputs,
                        .workspace = static_cast<std::byte*>(context.workspace),
                        .packed = blocks,
                        .literals = impl_->literals.data(),
                        .state = context.state,
                        .stream = context.stream,
                        .tokens = context.tokens.value_or(0)});
}

std::vector<Tensor> Program::run(std::span<const Tensor> inputs) const {
  check_count("run", inputs.size(), parameters().size(), "parameter");
  const cuda::ContextScope scope = impl_->home.enter();
  std::vector<Memory> input_memory;
  std::vector<const void*> input_pointers;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const BufferSpec& spec = parameters()[i];
    if (inputs[i].type() != spec.type) {
      fail("run: parameter {} is {}, but its tensor is {}", i, to_string(spec.type), to_string(inputs[i].type()));
    }
    ir::check_codes(inputs[i], format("run: parameter {}", i));
    input_memory.emplace_back(device(), spec.bytes, spec.layout.alignment).write(spec.encode(inputs[i]));
    input_pointers.push_back(input_memory.back().data());
  }
  std::vector<Memory> output_memory;
  std::vector<void*> output_pointers;
  for (const BufferSpec& spec : results()) {
    output_memory.push_back(compiler::filled_memory(device(), spec.bytes, compiler::kPoison, spec.layout.alignment));
    output_pointers.push_back(output_memory.back().data());
  }

  const Workspace workspace(*this);
  const RunContext context = workspace.context(nullptr, pack(input_pointers));
  run(input_pointers, output_pointers, context);
  compiler::synchronize(device(), context.stream);

  std::vector<Tensor> outputs;
  for (const BufferSpec& spec : results()) outputs.push_back(spec.decode(output_memory[outputs.size()].read()));
  return outputs;
}

Workspace::Workspace(const Program& program) : Workspace(std::span(&program, 1)) {}

Workspace::Workspace(std::span<const Program> programs) {
  const Device device = programs.empty() ? Device::Cpu : programs.front().device();
  std::size_t workspace_bytes = 0;
  std::size_t state_bytes = 0;
  for (const Program& program : programs) {
    if (program.device() != device) fail("one workspace cannot serve programs for the CPU and for a GPU");
    workspace_bytes = std::max(workspace_bytes, program.workspace_bytes());
    state_bytes = std::max(state_bytes, program.state_bytes());
  }
  impl_ = std::make_shared<const Impl>(
      Impl{Memory(device, workspace_bytes), compiler::filled_memory(device, state_bytes, {})});
}

RunContext Workspace::context(void* stream, PackedWeights weights) const {
  return {.stream = stream,
          .weights = std::move(weights),
          .workspace = impl_->workspace.data(),
          .workspace_bytes = impl_->workspace.size(),
          .state = impl_->state.data(),
          .state_bytes = impl_->state.size()};
}

}  // namespace fusemm
