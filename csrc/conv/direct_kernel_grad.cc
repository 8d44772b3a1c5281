// The kernel gradient by the direct method.
//
// Terms are the product's rows, and voxels its steps (multiply.h); the output's gradient is packed
// in place of the weights. A task sums one block of channels over a slice of the boxes. Its loops
// go box, panel, run of voxels, tile of rows, and its sums stay in the second-level cache.
#include "conv/algorithms.h"
#include "conv/direct_layout.h"
#include "conv/slices.h"
#include "scratch.h"

namespace layerkit::conv {
namespace {

// Each voxel of a run brings a line of inputs and a row of the panel to the first-level cache.
constexpr Index kRunVoxels = 128, kBoxOutputs = 512;
// Enough rows in a block to repay the packing.
constexpr Index kBlockRows = 384;

void pack_gradient(Lanes lanes, const float* dy, const Index* voxels, Index count, Index channels,
                   Index vectors, float* panel) {
  for (Index voxel = 0; voxel < count; ++voxel) {
    const float* from = dy + voxels[voxel];
    for (Index v = 0; v < vectors; ++v, panel += kLanes) {
      store(panel, lanes == Lanes::kInputs ? splat(from[v])
                                           : load(from + v * kLanes, channels - v * kLanes));
    }
  }
}

}  // namespace

void direct_kernel_grad(const Workers& workers, const Operands& operands, const Phase& phase) {
  const Index taps = phase.taps();
  const DirectLayout layout(operands.channels, taps,
                            round_up(ceil_div(kBlockRows, taps), kLineFloats));
  const Index blocks = layout.blocks.size();
  const Boxes boxes({phase}, layout.pitch, kBoxOutputs, 1);
  const Stage stage(phase, boxes.extents(), layout.pitch);
  const Slices slices(operands, phase, blocks,
                      std::min(boxes.count(), phase.outputs() / kBoxOutputs));

  const Index tasks = slices.count * blocks, threads = workers.count(tasks);
  const Index panel_rows = taps * layout.most_terms + kRowSlack;
  const Index most_voxels = volume(boxes.extents());
  const Scratch copies(stage.size() + kLanes, threads);
  const Scratch packed(kRunVoxels * kMostPanelVectors * kLanes, threads);
  const Scratch sums(panel_rows * layout.most_columns * kLanes, threads);
  const Scratch<Index> term_rows(panel_rows, threads);
  const Scratch<Index> input_steps(most_voxels, threads), output_steps(most_voxels, threads);
  const Lookaheads lookaheads(threads);
  workers.parallel_for(tasks, [&](Index task, Index worker) {
    const Block& block = layout.blocks[task % blocks];
    const Range own = part_of(boxes.count(), slices.count, task / blocks);
    float* weights = slices.weights(task / blocks);
    Index *terms = term_rows.part(worker), *inputs = input_steps.part(worker),
          *outputs = output_steps.part(worker);
    const Index rows = layout.list_terms(stage, block, terms);
    pad_rows(terms, rows);
    for (Index index = own.first; index < own.end; ++index) {
      const Box box = boxes.box(index, phase);
      const Index voxels = stage.list_inputs(box, inputs), runs = ceil_div(voxels, kRunVoxels);
      stage.list_outputs(box, outputs);
      stage.fill(copies.part(worker), operands.input, box, block.inputs);

      // While this box is multiplied, fetch the next one, or else where the sums will go.
      Lookahead lookahead = lookaheads.empty(worker);
      if (index + 1 < own.end) {
        stage.fetch(boxes.box(index + 1, phase), operands, block, lookahead);
      } else {
        layout.fetch_weights(stage, block, {0, rows}, weights, lookahead);
      }
      lookahead.spread_over(ceil_div(runs * rows * layout.columns(block), 2 * tile_rows(2)));

      for (Index number = 0; number < runs; ++number) {
        const Range run = part_of(voxels, runs, number);
        layout.for_each_panel(block, [&](Range panel, Index input) {
          const Index channel = block.outputs.first + panel.first * layout.outputs_per_column();
          pack_gradient(layout.lanes, operands.output + channel, outputs + run.first, run.size(),
                        block.outputs.end - channel, panel.size(), packed.part(worker));
          layout.multiply_into({copies.part(worker) + input, terms, rows, inputs + run.first,
                                run.size(), packed.part(worker), &lookahead},
                               panel.size(), sums.part(worker) + panel.first * panel_rows * kLanes,
                               index > own.first || number > 0);
        });
      }
    }
    layout.for_each_weight(stage, block, {0, rows}, panel_rows, [&](Index at, WeightLanes lanes) {
      lanes.write(weights, load(sums.part(worker) + at));
    });
  });
  slices.add_up(workers);
}

}  // namespace layerkit::conv
