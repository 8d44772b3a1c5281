// The direct method, for any geometry.
//
// A task takes one block of channels and one box of outputs (boxes.h). Its loops go phase, run of
// terms, panel, tile of rows (multiply.h), so that a panel of a run stays in the first-level cache
// while every row of the box passes.
#include "conv/algorithms.h"
#include "conv/direct_layout.h"
#include "scratch.h"

namespace layerkit::conv {
namespace {

constexpr Index kRunTerms = 2048 / kLanes, kBoxOutputs = 1024;
// Weights that serve so few boxes are packed where they are used, and never leave the cache.
constexpr Index kFewBoxes = 3;

// Where the last run of a panel goes. It adds the bias, and any `earlier` runs.
struct Target {
  float* output;
  const Index* rows;
  const float* bias;
  Index channels;
  const float* earlier;
};

template <int kVectors, Lanes kLanesHold>
void multiply_to(const Product& product, const Target to) {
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

void multiply_to(Lanes lanes, const Product& product, Index vectors, const Target& to) {
  if (lanes == Lanes::kGroups) return multiply_to<1, Lanes::kGroups>(product, to);
  as_constant<1, kMostPanelVectors>(vectors, [&](auto width) {
    lanes == Lanes::kInputs ? multiply_to<width, Lanes::kInputs>(product, to)
                            : multiply_to<width, Lanes::kOutputs>(product, to);
  });
}

// A phase's terms, which are the same for every block. One without taps still writes the bias.
struct Terms {
  Terms(const Phase& phase, const DirectLayout& layout, const Boxes& boxes, Index first)
      : stage(phase, boxes.extents(), layout.pitch),
        offsets(phase.taps() * layout.most_terms),
        first(first),
        runs(std::max<Index>(ceil_div(offsets.size(), kRunTerms), 1)) {
    layout.list_terms(stage, layout.blocks[0], offsets.data());
  }

  Range run(Index index) const { return part_of(offsets.size(), runs, index); }

  // The rows of a box for which a run reads more than the padding before and behind the volume.
  // On two planes, that is two thirds of the work.
  Range rows_reached(const Box& box, Range run) const {
    const Line& depth = stage.phase().lines[1];
    const Index plane = box[2].size() * box[3].size(), per_tap = offsets.size() / depth.taps;
    if (box[0].size() != 1) return {0, box[0].size() * box[1].size() * plane};
    const Index nearest = run.first / per_tap * depth.dilation,
                farthest = (run.end - 1) / per_tap * depth.dilation;
    const Range planes = inside(depth.origin + box[1].first * depth.stride + farthest, depth.stride,
                                box[1].size(), depth.input_size + farthest - nearest);
    return {planes.first * plane, planes.end * plane};
  }

  Stage stage;
  std::vector<Index> offsets;
  // Its place among the terms of all phases.
  Index first;
  Index runs;
};

}  // namespace

double direct_cost(const Channels& channels, const Phase& phase) {
  // Packing a vector of weights costs about as much as so many outputs.
  constexpr double kPacking = 30;
  const Index taps = phase.taps();
  return (phase.outputs() + kPacking) *
         cost_per_output(channels, taps, choose_lanes(channels, taps));
}

void direct_correlate(const Workers& workers, const Operands& operands,
                      const std::vector<Phase>& phases) {
  Index most_taps = 0;
  for (const Phase& phase : phases) most_taps = std::max(most_taps, phase.taps());
  const DirectLayout layout(operands.channels, most_taps, operands.channels.inputs);
  const Index blocks = layout.blocks.size(), term_floats = layout.most_columns * kLanes;
  const Boxes boxes(phases, layout.pitch, kBoxOutputs, ceil_div(4 * workers.count(), blocks));
  const Index tasks = boxes.count() * blocks, threads = workers.count(tasks);

  std::vector<Terms> phase_terms;
  Index all_terms = 0, stage_size = 0;
  for (const Phase& phase : phases) {
    const Terms& terms = phase_terms.emplace_back(phase, layout, boxes, all_terms);
    all_terms += terms.offsets.size();
    stage_size = std::max(stage_size, terms.stage.size());
  }
  std::vector<float> bias(operands.bias,
                          operands.bias + operands.channels.groups * operands.channels.outputs);
  bias.resize(bias.size() + kLanes);

  const bool packs_locally = boxes.count() <= kFewBoxes;
  const Scratch packed((packs_locally ? kRunTerms : all_terms) * term_floats,
                       packs_locally ? threads : blocks);
  const auto pack = [&](const Terms& terms, const Block& block, Range run, float* panels) {
    layout.for_each_weight(terms.stage, block, run, run.size(), [&](Index at, WeightLanes lanes) {
      store(panels + at, lanes.read(operands.weights));
    });
  };
  const auto shared_panels = [&](const Terms& terms, Index block, Range run) {
    return packed.part(block) + (terms.first + run.first) * term_floats;
  };
  workers.parallel_for(packs_locally ? 0 : blocks * phases.size(), [&](Index task, Index) {
    const Terms& terms = phase_terms[task / blocks];
    for (Index index = 0; index < terms.runs; ++index) {
      const Range run = terms.run(index);
      pack(terms, layout.blocks[task % blocks], run, shared_panels(terms, task % blocks, run));
    }
  });

  const Index most_rows = volume(boxes.extents()) + kRowSlack;
  const Scratch copies(stage_size + kLanes, threads), sums(most_rows * term_floats, threads);
  const Scratch<Index> input_rows(most_rows, threads), output_rows(most_rows, threads);
  const Lookaheads lookaheads(threads);
  workers.parallel_for(tasks, [&](Index task, Index worker) {
    const Block& block = layout.blocks[task % blocks];
    Index *inputs = input_rows.part(worker), *outputs = output_rows.part(worker);
    for (const Terms& terms : phase_terms) {
      const Box box = boxes.box(task / blocks, terms.stage.phase());
      const Index rows = terms.stage.list_inputs(box, inputs);
      terms.stage.list_outputs(box, outputs);
      pad_rows(inputs, rows);
      pad_rows(outputs, rows);
      terms.stage.fill(copies.part(worker), operands.input, box, block.inputs);
      for (Index index = 0; index < terms.runs; ++index) {
        const Range run = terms.run(index);
        const bool is_last = index + 1 == terms.runs;
        float* panels =
            packs_locally ? packed.part(worker) : shared_panels(terms, task % blocks, run);
        const Range reached = index > 0 && !is_last ? terms.rows_reached(box, run) : Range{0, rows};
        Lookahead lookahead = lookaheads.empty(worker);
        if (packs_locally) {
          pack(terms, block, run, panels);
          if (!is_last)
            layout.fetch_weights(terms.stage, block, terms.run(index + 1), operands.weights,
                                 lookahead);
          lookahead.spread_over(ceil_div(reached.size() * layout.columns(block), 2 * tile_rows(2)));
        }
        layout.for_each_panel(block, [&](Range panel, Index input) {
          const Product product{copies.part(worker) + input,
                                inputs,
                                rows,
                                terms.offsets.data() + run.first,
                                run.size(),
                                panels + panel.first * run.size() * kLanes,
                                packs_locally ? &lookahead : nullptr};
          float* panel_sums = sums.part(worker) + panel.first * most_rows * kLanes;
          if (!is_last) {
            Product part = product;
            const Index skipped = reached.first / tile_rows(panel.size()) * tile_rows(panel.size());
            part.rows += skipped;
            part.row_count = reached.end - skipped;
            return layout.multiply_into(part, panel.size(),
                                        panel_sums + skipped * panel.size() * kLanes, index > 0);
          }
          const Index channel = block.outputs.first + panel.first * layout.outputs_per_column();
          multiply_to(layout.lanes, product, panel.size(),
                      {operands.output + channel, outputs, &bias[channel],
                       block.outputs.end - channel, index > 0 ? panel_sums : nullptr});
        });
      }
    }
  });
}

}  // namespace layerkit::conv
