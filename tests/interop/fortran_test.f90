! Every function of the Fortran module, on three ranks.
program fortran_test
  use, intrinsic :: iso_fortran_env, only: int32, int64, real32, real64
  use lockstep
  use mpi
  implicit none

  type(lockstep_group) :: world, part, none
  integer :: rank, ranks, communicator, ierror

  call require(lockstep_last_error() == "", "there is no error at first")
  call refused(lockstep_group_from_mpi(mpi_comm_world, part), lockstep_error, "MPI_Init")
  call mpi_init(ierror)
  call check(lockstep_group_world(world))
  call check(lockstep_group_rank(world, rank))
  call mpi_comm_split(mpi_comm_world, rank/2, 0, communicator, ierror)
  call check(lockstep_group_from_mpi(communicator, part))
  call check(lockstep_group_size(part, ranks))
  call require(ranks == 2 - rank/2, "a group has its communicator's size")
  call lockstep_group_free(part)
  call lockstep_group_free(part)
  call refused(lockstep_group_barrier(none), lockstep_error, "'group' is null")
  call refused(lockstep_group_from_mpi(12345, part), lockstep_error, "12345 is not")
  call refused(lockstep_group_from_mpi(mpi_comm_null, part), lockstep_error, "MPI_COMM_NULL")

  call test_collectives()
  call test_reducer()
  call check(lockstep_group_barrier(world))
  call mpi_finalize(ierror)
  call lockstep_group_free(world)

contains

  subroutine test_collectives()
    integer(int32), target :: small(1)
    integer(int64), target :: large(2)
    real(real32), target :: cube(2, 3, 4), empty(0)
    small = rank + 1
    large = 2_int64**40 + rank
    cube = real(rank)
    call check(lockstep_group_all_reduce(world, lockstep_view(small), lockstep_sum))
    call check(lockstep_group_all_reduce(world, lockstep_view(large(1:1)), lockstep_min))
    call check(lockstep_group_all_reduce(world, lockstep_view(large(2:2)), lockstep_max))
    call check(lockstep_group_all_reduce(world, lockstep_view(cube(:, :, 1:2)), lockstep_mean))
    call check(lockstep_group_broadcast(world, lockstep_view(cube(:, :, 3:4)), 2))
    call check(lockstep_group_all_reduce(world, lockstep_view(empty), lockstep_sum))
    call require(small(1) == 6 .and. all(large - 2_int64**40 == [0, 2]), "integers are reduced")
    call require(all(abs(cube(:, :, 1:2) - 1) < 1e-6), "a mean is taken")
    call require(all(abs(cube(:, :, 3:4) - 2) < 1e-6), "the root's values arrive")
  end subroutine

  subroutine test_reducer()
    type(lockstep_reducer) :: reducer
    real(real32), target :: weight(2, 2), gradient(2, 2)
    real(real64), allocatable, target :: spare(:)
    logical :: used
    weight = real(rank + 5)
    allocate (spare(3), source=1d0)
    call check(lockstep_reducer_create(world, [lockstep_parameter("weight", lockstep_view(weight)), &
                                               lockstep_parameter("spare", lockstep_view(spare))], &
                                       reducer, bucket_bytes=8))
    call require(all(abs(weight - 5) < 1e-6), "all start from the weights of rank 0")

    call check(lockstep_reducer_begin(reducer, 1d0))
    if (rank == 1) call check(lockstep_reducer_fail(reducer, "it diverged  "))
    call refused(lockstep_reducer_finish(reducer), lockstep_group_error, "1 failed: 'it diverged'")

    gradient = reshape([1, 2, 3, 4], [2, 2])*3.0*real(rank)
    call check(lockstep_reducer_begin(reducer, real(rank, real64)))
    call check(lockstep_reducer_add(reducer, "weight  ", lockstep_view(gradient)))
    call check(lockstep_reducer_finish(reducer))
    call check(lockstep_reducer_mean(reducer, "weight", lockstep_view(gradient), used))
    call require(used .and. all(abs(gradient - reshape([5, 10, 15, 20], [2, 2])) < 1e-5), &
                 "ranks weigh what their samples do")
    call check(lockstep_reducer_mean(reducer, "spare", lockstep_view(spare), used))
    call require(.not. used .and. all(abs(spare) < 1e-30), "an unused parameter gets zeros")
    call lockstep_reducer_free(reducer)
    call refused(lockstep_reducer_finish(reducer), lockstep_error, "'reducer' is null")
  end subroutine

  subroutine require(holds, promise)
    logical, intent(in) :: holds
    character(len=*), intent(in) :: promise
    if (.not. holds) error stop "it is not so that "//promise//"; "//lockstep_last_error()
  end subroutine

  subroutine check(status)
    integer, intent(in) :: status
    call require(status == lockstep_ok, "the call succeeds")
  end subroutine

  subroutine refused(status, expected, words)
    integer, intent(in) :: status, expected
    character(len=*), intent(in) :: words
    call require(status == expected, "the call fails")
    call require(index(lockstep_last_error(), words) > 0, "the error says "//words)
  end subroutine

end program
