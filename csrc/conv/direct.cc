// The direct method, for any geometry.
//
// A task takes one block of channels and one box of outputs (boxes.h). Its loops go phase, panel,
// run of steps, tile of rows (multiply.h), so that a run of packed weights stays in the first-level
// cache while every row of the box passes. The kernel gradient exchanges rows and steps, packs the
// output's gradient in place of the weights, and sums over a slice of the boxes.
#include "conv/algorithms.h"
#include "conv/boxes.h"
#include "conv/multiply.h"
#include "conv/slices.h"
#include "scratch.h"

namespace layerkit::conv {
namespace {

constexpr Index kRunFloats = 4096;
constexpr Index kBoxOutputs = 1024, kGradientBoxOutputs = 512;
constexpr Index kBlockOutputs = 96, kDepthwiseChannels = 64;
// The kernel gradient's rows in one block: enough to repay the packing of the output's gradient.
constexpr Index kGradientRows = 384;

// What the lanes of a vector hold.
enum class Lanes {
  kOutputs,  // Output channels; an input is broadcast to all.
  kInputs,   // Input channels, where outputs are too few; the lanes are summed at the end.
  kGroups,   // Groups of one channel each: a depthwise convolution.
};

double cost_per_output(const Channels& channels, Index taps, Lanes lanes) {
  constexpr double kLaneSum = 10, kLoadBound = 1.15;
  if (lanes == Lanes::kGroups) return kLoadBound * taps * ceil_div(channels.groups, kLanes);
  if (lanes == Lanes::kInputs) {
    return channels.groups * channels.outputs *
           (kLoadBound * taps * ceil_div(channels.inputs, kLanes) + kLaneSum);
  }
  const Index vectors = ceil_div(channels.outputs, kLanes);
  return channels.groups * taps * channels.inputs * (vectors == 1 ? kLoadBound : vectors);
}

Lanes choose_lanes(const Channels& channels, Index taps) {
  if (channels.inputs == 1 && channels.outputs == 1 && channels.groups > 1) return Lanes::kGroups;
  const auto cost = [&](Lanes lanes) { return cost_per_output(channels, taps, lanes); };
  return cost(Lanes::kInputs) < cost(Lanes::kOutputs) ? Lanes::kInputs : Lanes::kOutputs;
}

// How blocks of channels map to the product's terms (tap and input channel) and columns.
struct Layout {
  Layout(const Channels& channels, Index taps, Index most_inputs)
      : channels(channels), lanes(choose_lanes(channels, taps)) {
    if (lanes == Lanes::kGroups) {
      const Channels merged{1, 1, channels.groups, 0, 0, 1};
      blocks = cut_channels(merged, 1, kDepthwiseChannels);
      for (Block& block : blocks) block.inputs = block.outputs;
    } else {
      blocks = cut_channels(channels, most_inputs, kBlockOutputs);
    }
    for (const Block& block : blocks) {
      pitch = std::max(pitch, block.inputs.size());
      most_terms = std::max(most_terms, terms_per_tap(block));
      most_columns = std::max(most_columns, columns(block));
    }
    if (is_lanewise()) pitch = round_up(pitch, kLanes);
    // Rows a multiple of 1 KiB apart would crowd into a few sets of the cache.
    if (pitch % 256 == 0) pitch += 16;
  }

  bool is_lanewise() const { return lanes != Lanes::kOutputs; }
  Index inputs_per_term() const { return lanes == Lanes::kOutputs ? 1 : kLanes; }
  Index outputs_per_column() const { return lanes == Lanes::kInputs ? 1 : kLanes; }

  Index terms_per_tap(const Block& block) const {
    return lanes == Lanes::kGroups ? 1 : ceil_div(block.inputs.size(), inputs_per_term());
  }
  Index columns(const Block& block) const {
    return ceil_div(block.outputs.size(), outputs_per_column());
  }

  // Calls body(columns, offset of their input in a voxel) for each panel.
  template <typename Body>
  void for_each_panel(const Block& block, const Body& body) const {
    const bool own_inputs = lanes == Lanes::kGroups;
    const Index total = columns(block), panels = own_inputs ? total : panel_count(total);
    for (Index panel = 0; panel < panels; ++panel) {
      body(part_of(total, panels, panel), own_inputs ? panel * kLanes : 0);
    }
  }

  // Lists each term's offset in the copy of a box.
  Index list_terms(const Stage& stage, const Block& block, Index* offsets) const {
    const Index terms = terms_per_tap(block), step = inputs_per_term();
    Index count = 0;
    stage.for_each_tap([&](Index offset, Index) {
      for (Index term = 0; term < terms; ++term) offsets[count++] = offset + term * step;
    });
    return count;
  }

  // Calls body(offset in the panels, WeightLanes) for every term and column. A panel has
  // `panel_rows` rows of vectors.
  template <typename Body>
  void for_each_weight(const Stage& stage, const Block& block, Index panel_rows,
                       const Body& body) const {
    const Index terms = terms_per_tap(block);
    Index first_term = 0;
    stage.for_each_tap([&](Index, Index tap) {
      for_each_panel(block, [&](Range panel, Index) {
        Index at = (panel.first * panel_rows + first_term * panel.size()) * kLanes;
        for (Index term = 0; term < terms; ++term) {
          for (Index column = panel.first; column < panel.end; ++column, at += kLanes) {
            const Index input = term * inputs_per_term(), output = column * outputs_per_column();
            const Index offset = tap + block.weight_offset + input * channels.input_pitch;
            if (lanes == Lanes::kInputs) {
              body(at, WeightLanes{offset + output * channels.output_pitch, channels.input_pitch,
                                   block.inputs.size() - input});
            } else {
              const Index apart = lanes == Lanes::kGroups ? 1 : channels.output_pitch;
              body(at, WeightLanes{offset + output * apart, apart, block.outputs.size() - output});
            }
          }
        }
      });
      first_term += terms;
    });
  }

  void multiply_into(const Product& product, Index vectors, float* sums, bool add) const {
    is_lanewise() ? conv::multiply_into<true>(product, vectors, sums, add)
                  : conv::multiply_into<false>(product, vectors, sums, add);
  }

  Channels channels;
  Lanes lanes;
  std::vector<Block> blocks;
  Index pitch = 0, most_terms = 0, most_columns = 0;
};

// The steps of `product` in run `index` of `runs`.
Product run_of(Product product, Index vectors, Index runs, Index index) {
  const Range run = part_of(product.step_count, runs, index);
  product.steps += run.first;
  product.step_count = run.size();
  product.b += run.first * vectors * kLanes;
  return product;
}

// Where the last run of a panel goes. It adds the bias, and any `earlier` runs.
struct Target {
  float* output;
  const Index* rows;
  const float* bias;
  Index channels;
  const float* earlier;
};

template <int kVectors, Lanes kLanesHold>
void multiply_to_output(const Product& product, const Target to) {
  multiply<kVectors, kLanesHold != Lanes::kOutputs>(
      product, [to](Index row, Index v, Vec sum) LAYERKIT_INLINE_LAMBDA {
        if (to.earlier) sum += load(to.earlier + (row * kVectors + v) * kLanes);
        if constexpr (kLanesHold == Lanes::kInputs) {
          to.output[to.rows[row] + v] = sum_lanes(sum) + to.bias[v];
        } else {
          const Index count = v + 1 < kVectors ? kLanes : to.channels - v * kLanes;
          store(to.output + to.rows[row] + v * kLanes, sum + load(to.bias + v * kLanes), count);
        }
      });
}

void multiply_panel(const Layout& layout, const Product& product, Index vectors, float* sums,
                    Target to) {
  const Index runs =
      std::max<Index>(ceil_div(product.step_count * vectors * kLanes, kRunFloats), 1);
  for (Index run = 0; run + 1 < runs; ++run) {
    layout.multiply_into(run_of(product, vectors, runs, run), vectors, sums, run > 0);
    to.earlier = sums;
  }
  const Product last = run_of(product, vectors, runs, runs - 1);
  if (layout.lanes == Lanes::kGroups) return multiply_to_output<1, Lanes::kGroups>(last, to);
  as_constant<1, kMostPanelVectors>(vectors, [&](auto width) {
    layout.is_lanewise() ? multiply_to_output<width, Lanes::kInputs>(last, to)
                         : multiply_to_output<width, Lanes::kOutputs>(last, to);
  });
}

void pack_output_gradient(const Layout& layout, const float* dy, const Index* voxels, Index count,
                          Index channels, Index vectors, float* panel) {
  const bool is_splat = layout.lanes == Lanes::kInputs;
  for (Index voxel = 0; voxel < count; ++voxel) {
    const float* from = dy + voxels[voxel];
    for (Index v = 0; v < vectors; ++v, panel += kLanes) {
      store(panel, is_splat ? splat(from[v]) : load(from + v * kLanes, channels - v * kLanes));
    }
  }
}

}  // namespace

double direct_cost(const Channels& channels, const Phase& phase) {
  // Packing a vector of weights costs about as much as so many outputs.
  constexpr double kPacking = 12;
  const Index taps = phase.taps();
  return (phase.outputs() + kPacking) *
         cost_per_output(channels, taps, choose_lanes(channels, taps));
}

void direct_correlate(const Workers& workers, const Operands& operands,
                      const std::vector<Phase>& phases) {
  Index most_taps = 0;
  for (const Phase& phase : phases) most_taps = std::max(most_taps, phase.taps());
  const Layout layout(operands.channels, most_taps, operands.channels.inputs);
  const Index blocks = layout.blocks.size(), phase_count = phases.size();
  const Boxes boxes(phases, layout.pitch, kBoxOutputs, ceil_div(4 * workers.count(), blocks));

  // Every block has the same terms. `firsts` says where each phase's begin.
  std::vector<Stage> stages;
  std::vector<Index> terms, firsts{0};
  Index stage_size = 0;
  for (const Phase& phase : phases) {
    const Stage& stage = stages.emplace_back(phase, boxes.extents(), layout.pitch);
    stage_size = std::max(stage_size, stage.size());
    terms.resize(firsts.back() + phase.taps() * layout.most_terms);
    layout.list_terms(stage, layout.blocks[0], terms.data() + firsts.back());
    firsts.push_back(terms.size());
  }

  const Index term_floats = layout.most_columns * kLanes;
  const Scratch packed(terms.size() * term_floats, blocks);
  workers.parallel_for(blocks * phase_count, [&](Index task, Index) {
    const Index block = task / phase_count, phase = task % phase_count;
    float* panels = packed.part(block) + firsts[phase] * term_floats;
    layout.for_each_weight(
        stages[phase], layout.blocks[block], firsts[phase + 1] - firsts[phase],
        [&](Index at, WeightLanes lanes) { store(panels + at, lanes.read(operands.weights)); });
  });
  std::vector<float> bias(operands.bias,
                          operands.bias + operands.channels.groups * operands.channels.outputs);
  bias.resize(bias.size() + kLanes);

  const Index tasks = boxes.count() * blocks, threads = workers.count(tasks);
  const Index most_rows = volume(boxes.extents()) + kRowSlack;
  const Scratch copies(stage_size + kLanes, threads);
  const Scratch sums(most_rows * kMostPanelVectors * kLanes, threads);
  const Scratch<Index> input_rows(most_rows, threads), output_rows(most_rows, threads);
  workers.parallel_for(tasks, [&](Index task, Index worker) {
    const Block& block = layout.blocks[task % blocks];
    Index *inputs = input_rows.part(worker), *outputs = output_rows.part(worker);
    for (Index phase = 0; phase < phase_count; ++phase) {
      const Box box = boxes.box(task / blocks, phases[phase]);
      const Index rows = stages[phase].list_inputs(box, inputs);
      const Index steps = firsts[phase + 1] - firsts[phase];
      stages[phase].list_outputs(box, outputs);
      pad_rows(inputs, rows);
      pad_rows(outputs, rows);
      stages[phase].fill(copies.part(worker), operands.input, box, block.inputs);
      const float* panels = packed.part(task % blocks) + firsts[phase] * term_floats;
      layout.for_each_panel(block, [&](Range panel, Index input) {
        const Index channel = block.outputs.first + panel.first * layout.outputs_per_column();
        multiply_panel(layout,
                       {copies.part(worker) + input, inputs, rows, terms.data() + firsts[phase],
                        steps, panels + panel.first * steps * kLanes},
                       panel.size(), sums.part(worker),
                       {operands.output + channel, outputs, &bias[channel],
                        block.outputs.end - channel, nullptr});
      });
    }
  });
}

void direct_kernel_grad(const Workers& workers, const Operands& operands, const Phase& phase) {
  const Index taps = phase.taps();
  const Layout layout(operands.channels, taps, round_up(ceil_div(kGradientRows, taps), 16));
  const Index blocks = layout.blocks.size();
  const Boxes boxes({phase}, layout.pitch, kGradientBoxOutputs, 1);
  const Stage stage(phase, boxes.extents(), layout.pitch);
  const Slices slices(operands, phase, blocks,
                      std::min(boxes.count(), phase.outputs() / kGradientBoxOutputs));

  const Index tasks = slices.count * blocks, threads = workers.count(tasks);
  const Index panel_rows = taps * layout.most_terms + kRowSlack;
  const Index most_voxels = volume(boxes.extents());
  const Scratch copies(stage.size() + kLanes, threads);
  const Scratch packed(most_voxels * kMostPanelVectors * kLanes, threads);
  const Scratch sums(panel_rows * layout.most_columns * kLanes, threads);
  const Scratch<Index> term_rows(panel_rows, threads);
  const Scratch<Index> input_steps(most_voxels, threads), output_steps(most_voxels, threads);
  workers.parallel_for(tasks, [&](Index task, Index worker) {
    const Block& block = layout.blocks[task % blocks];
    const Index slice = task / blocks;
    const Range own = part_of(boxes.count(), slices.count, slice);
    Index *terms = term_rows.part(worker), *inputs = input_steps.part(worker);
    const Index rows = layout.list_terms(stage, block, terms);
    pad_rows(terms, rows);
    for (Index index = own.first; index < own.end; ++index) {
      const Box box = boxes.box(index, phase);
      const Index voxels = stage.list_inputs(box, inputs);
      stage.list_outputs(box, output_steps.part(worker));
      stage.fill(copies.part(worker), operands.input, box, block.inputs);
      layout.for_each_panel(block, [&](Range panel, Index input) {
        const Index channel = block.outputs.first + panel.first * layout.outputs_per_column();
        pack_output_gradient(layout, operands.output + channel, output_steps.part(worker), voxels,
                             block.outputs.end - channel, panel.size(), packed.part(worker));
        const Product product{copies.part(worker) + input, terms, rows, inputs, voxels,
                              packed.part(worker)};
        // Here each step reads a cache line of inputs too, so a run is half as long.
        const Index runs = ceil_div(2 * voxels * panel.size() * kLanes, kRunFloats);
        for (Index run = 0; run < runs; ++run) {
          layout.multiply_into(run_of(product, panel.size(), runs, run), panel.size(),
                               sums.part(worker) + panel.first * panel_rows * kLanes,
                               index > own.first || run > 0);
        }
      });
    }
    layout.for_each_weight(stage, block, panel_rows, [&](Index at, WeightLanes lanes) {
      lanes.write(slices.weights(slice), load(sums.part(worker) + at));
    });
  });
  slices.add_up(workers);
}

}  // namespace layerkit::conv
