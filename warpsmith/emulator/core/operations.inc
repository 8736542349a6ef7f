// The table of operations. The enum Op, the dispatch, the validation and all that Python knows of an operation come
// from its row here. Whoever includes this file defines OP(name, handler, issue, traits, operands).
//
//   handler   the method of a unit that executes it; interpreter.h lists the units
//   issue     how the interpreter hands it a warp's lanes: an Issue of operations.h
//   traits    what the trace and the evaluators must know of it: Traits of operations.h
//   operands  ptx(opcode, results, sources), if it is one PTX instruction whose operands are passed on as they are;
//             or FITS(condition), which makes it safe to execute, if a rule in emulator/opcodes*.py emits it
//
// The comments give the operand lists d (written) and s (read). An address is two words, low first, but an address in
// shared or tensor memory is one.

// `form` indexes alu_forms(), which is the table of the instructions that work lane by lane.
OP(Alu, arithmetic.compute, Lanes, 0, FITS(alu_fits(in)))
// d: value. `form` is a Special.
OP(Special, special_registers.read, Lanes, 0, FITS(counts(in, 1, 0) && form_is<Special>(in)))

// Control flow. A branch goes to `target`.
OP(Branch, control.skip, Branch, kEndsRun, FITS(true))
OP(Nop, control.skip, Lanes, 0, FITS(true))
// s: nanoseconds.
OP(Sleep, control.skip, Lanes, kSyncs, FITS(counts(in, 0, 1)))
// With `form` 1, it is a failed assertion.
OP(Trap, control.trap, Lanes, 0, FITS(true))
// s: the address of a format, the address of its arguments.
OP(Print, printer.print, EachLane, 0, FITS(counts(in, 0, 4)))
OP(Unknown, control.give_up, Lanes, 0, FITS(true))
OP(Exit, blocks.exit, Stops, kEndsRun, FITS(true))
OP(GridTrigger, launch_control.trigger, Lanes, kEndsRun | kSyncs, ptx("griddepcontrol.launch_dependents"))
OP(GridWait, launch_control.wait, Stops, kEndsRun | kRecords, ptx("griddepcontrol.wait"))
// `offset` is the registers that each thread is to have.
OP(SetRegisters, register_pool.resize, Retries, kEndsRun, FITS(in.offset > 0 && in.offset < 1 << 16))
// s: shared address, mbarrier.
OP(TryCancel, launch_control.try_cancel, EachLane, kEndsRun | kSyncs, FITS(counts(in, 0, 2)))

// d: pieces; s: address.
OP(Load, load_store.load, Lanes, kAccesses, FITS(access_fits(in, 4) && counts(in, in.count, 2)))
// s: address, pieces.
OP(Store, load_store.store, MayLag, kAccesses | kStores, FITS(access_fits(in, 4) && counts(in, 0, 2 + in.count)))
// d: old words, or none for `red`; s: address, operand words. `form` indexes atomic_forms().
OP(Atomic, load_store.atomic, MayLag, kAccesses | kStores, FITS(atomic_fits(in)))
// d: words; s: multicast address. `form` indexes atomic_forms().
OP(LoadReduce, load_store.load_reduce, Lanes, kAccesses,
   FITS(is_atomic_access(in) && in.width >= 4 && counts(in, in.bytes() / 4, 2)))

// No instruction. s: the high word of the cache policy that the next one has.
OP(CachePolicy, hints.set_policy, Lanes, 0, FITS(counts(in, 0, 1)))
// s: address, bytes. With `form` 1 it is a bulk prefetch.
OP(Prefetch, hints.prefetch, Lanes, kRecords, FITS(counts(in, 0, 3)))
// s: tensor map address, coordinates.
OP(TensorPrefetch, hints.prefetch_box, EachLane, kRecords, FITS(in.nd == 0 && in.ns > 2 && in.ns <= 7))

OP(Fence, order.fence, Lanes, kEndsRun | kSyncs, FITS(in.strong()))
// Between the generic and the async proxy, for `space`.
OP(ProxyFence, order.fence_proxies, Lanes, kSyncs, FITS(true))
OP(InitFence, mbarriers.fence_inits, Lanes, kSyncs, ptx("fence.mbarrier_init.release.cluster"))

// d: value, predicate; s: member mask, a, b, c. `form` is a Collective.
OP(Collective, collectives.meet, Stops, 0, FITS(counts(in, 2, 4) && form_is<Collective>(in)))
// d: reduction; s: id, thread count, predicate. `form` is a BarrierMode.
OP(Barrier, barriers.arrive, Stops, kEndsRun | kRecords, FITS(counts(in, 1, 3) && form_is<BarrierMode>(in)))
OP(ClusterArrive, barriers.cluster_arrive, Stops, kEndsRun | kRecords, FITS(true))
OP(ClusterWait, barriers.cluster_wait, Stops, kEndsRun | kRecords, FITS(true))

OP(BarrierInit, mbarriers.init, EachLane, 0, ptx("mbarrier.init{.shared}{.shared::cta}.b64", "", "sw"))
OP(BarrierInval, mbarriers.invalidate, EachLane, 0, ptx("mbarrier.inval{.shared}{.shared::cta}.b64", "", "s"))
// d: state; s: mbarrier, arrivals, expected bytes or a mask of blocks. `form` is an Arrival.
OP(Arrive, mbarriers.arrive, Lanes, kEndsRun | kRecords, FITS(counts(in, 1, 3) && form_is<Arrival>(in) && in.strong()))
// d: predicate; s: mbarrier, and a parity if `form` is 1, else a state.
OP(PhaseWait, mbarriers.wait, Stops, kEndsRun | kRecords, FITS(counts(in, 1, 2) && in.strong()))

// s: shared address in two words, global address, source bytes.
OP(CopyAsync, copies.copy, Lanes, kAccesses | kStores, FITS(access_fits(in, 4) && counts(in, 0, 5)))
// s: shared address, mbarrier, pieces. If it reduces, `form` indexes atomic_forms().
OP(StoreAsync, copies.store, Lanes, kEndsRun | kRecords | kStores,
   FITS(access_fits(in, 4) && in.width == 4 && counts(in, 0, 2 + in.count) && is_atomic_form(in.form)))
// s: address, address, bytes, mbarrier, block mask. `space` is the destination's and `form` the source's.
// If it reduces, `target` indexes atomic_forms().
OP(BulkCopy, copies.bulk_copy, EachLane, kEndsRun | kRecords | kStores,
   FITS(counts(in, 0, 7) && is_atomic_form(in.target) && in.form <= u16(Space::SharedCluster)))
// s: shared address, tensor map address, mbarrier, block mask, coordinates. `space` is the destination's.
// If it reduces, `form` is an AtomicOp.
OP(TensorCopy, copies.tensor_copy, Lanes, kEndsRun | kRecords | kStores, FITS(in.nd == 0 && in.ns > 5))
// st.bulk. s: shared address, bytes.
OP(ZeroFill, copies.zero_fill, EachLane, kStores | kSyncs, FITS(counts(in, 0, 2)))
// A wait lets `offset` groups stay pending. With `form` 1, it waits only for the reads of bulk copies.
OP(CommitAsync, copy_groups.commit, Lanes, kEndsRun | kSyncs, FITS(true))
OP(WaitAsync, copy_groups.wait, Lanes, kEndsRun | kSyncs, FITS(in.offset >= 0))
OP(CommitBulk, copy_groups.commit_bulk, Lanes, kSyncs, FITS(true))
OP(WaitBulk, copy_groups.wait_bulk, Lanes, kEndsRun | kSyncs, FITS(in.offset >= 0))

// s: address, value (two words). `form` is a MapField, and `target` the dimension.
OP(MapReplace, tensor_maps.replace, Lanes, kStores, FITS(counts(in, 0, 4) && form_is<MapField>(in) && in.target < 5))
// s: global address, shared address.
OP(MapPublish, tensor_maps.copy_and_release, Warp, kStores | kSyncs, FITS(counts(in, 0, 3)))
OP(MapRelease, order.release_tensor_maps, Lanes, kSyncs, FITS(true))
// s: address.
OP(MapAcquire, tensor_maps.acquire, Lanes, kSyncs, FITS(counts(in, 0, 2)))

// d: fragments; s: row address. `form` is a MatrixForm.
OP(LoadMatrix, matrices.load, Warp, kAccesses,
   FITS(form_is<MatrixForm>(in) && in.bytes() == 16 && in.nd >= 1 && in.nd <= 4 && in.ns == 2))
// s: row address, fragments.
OP(StoreMatrix, matrices.store, Warp, kAccesses | kStores,
   FITS(in.bytes() == 16 && in.nd == 0 && in.ns >= 3 && in.ns <= 6))
OP(MoveMatrix, matrices.transpose, Warp, 0, ptx("movmatrix.sync.aligned.m8n8.trans.b16", "w", "w"))
// d: D; s: C, A, B. `form` is A's Number plus 16 times B's, `count` B's registers, and `target` a Sum.
OP(Mma, matrices.mma, Warp, 0,
   FITS(in.count >= 1 && in.count <= 2 && counts(in, 4, 4 + 3 * in.count) && are_wide_numbers(in.form) &&
        in.target < kMemberCount<Sum>))

// The products of a wgmma. s: B (two words), A (two words, or four registers). `form` is as for Mma, and N is 8 *
// `count`.
OP(GroupMma, group_mmas.multiply, Warp, kEndsRun | kRecords,
   FITS(in.nd == 0 && (in.ns == 4 || in.ns == 6) && in.count >= 1 && in.count <= 32 && are_wide_numbers(in.form)))
// Adds them to its accumulators from number `target` on. d: those; s: accumulate, the same. `form` is a Sum.
OP(GroupSum, group_mmas.accumulate, Warp, 0, FITS(in.ns == in.nd + 1 && form_is<Sum>(in) && in.target < 128))
OP(GroupFence, group_mmas.fence, Warp, 0, ptx("wgmma.fence.sync.aligned"))
OP(GroupCommit, group_mmas.commit, Warp, kSyncs, ptx("wgmma.commit_group.sync.aligned"))
// Lets `offset` groups stay pending.
OP(GroupWait, group_mmas.wait, Retries, kEndsRun | kSyncs, FITS(in.offset >= 0))

// s: shared address, columns.
OP(TensorAlloc, tensor_memory.allocate, Retries, kSyncs, FITS(counts(in, 0, 2)))
// s: tensor address, columns.
OP(TensorFree, tensor_memory.deallocate, Retries, kEndsRun | kSyncs, FITS(counts(in, 0, 2)))
OP(TensorRelinquish, tensor_memory.relinquish_permit, Warp, kSyncs, FITS(true))
// d: registers from number `target` on; s: tensor address. `form` is a TensorShape.
OP(TensorLoad, tensor_memory.load, Warp, 0,
   FITS(in.nd >= 1 && in.ns == 1 && form_is<TensorShape>(in) && in.target < 128))
// s: tensor address, registers.
OP(TensorStore, tensor_memory.store, Warp, kStores,
   FITS(in.nd == 0 && in.ns >= 2 && form_is<TensorShape>(in) && in.target < 128))
// For stores if `form` is 1, else for loads.
OP(TensorWait, tensor_memory.wait, Warp, 0, FITS(true))
// No instruction: emulator/pending_loads.py puts it where all but the last `offset` TensorLoads have been used.
OP(TensorLoadsUsed, tensor_memory.note_loads_used, Lanes, 0, FITS(in.offset >= 0))

// s: D, A (two words), B (two words), descriptor, accumulate, A's scales or a lane mask, B's scales.
OP(TensorMma, tensor_cores.mma, EachLane, kEndsRun | kRecords,
   FITS(counts(in, 0, 9) && form_is<MmaKind>(in) && in.offset >= 0 && in.offset < 16))
// tcgen05.cp. s: tensor address, matrix descriptor. `form` is a FillShape.
OP(TensorFill, tensor_cores.copy, EachLane, kEndsRun | kRecords | kStores,
   FITS(counts(in, 0, 3) && form_is<FillShape>(in)))
OP(TensorRelease, tensor_cores.fence_before_sync, Lanes, 0, ptx("tcgen05.fence::before_thread_sync"))
OP(TensorAcquire, tensor_cores.fence_after_sync, Lanes, 0, ptx("tcgen05.fence::after_thread_sync"))
