! Fits a parabola to a sine, with gradients worked out by hand: mpirun -np 2 fit_fortran
program fit
  use, intrinsic :: iso_fortran_env, only: error_unit, real64
  use lockstep
  use mpi
  implicit none

  real(real64), target :: w(3) = 0, gradient(3)
  real(real64), allocatable :: x(:), error(:)
  type(lockstep_group) :: group
  type(lockstep_reducer) :: reducer
  integer :: rank, ranks, step, i, ierror

  call mpi_init(ierror)
  call mpi_comm_rank(mpi_comm_world, rank, ierror)
  call mpi_comm_size(mpi_comm_world, ranks, ierror)
  allocate (x, source=[(i/25d0 - 1, i=rank, 49, ranks)])
  allocate (error, mold=x)

  call check(lockstep_group_from_mpi(mpi_comm_world, group))
  call check(lockstep_reducer_create(group, [lockstep_parameter("w", lockstep_view(w))], reducer))
  do step = 1, 60
    error(:) = w(1) + w(2)*x + w(3)*x**2 - sin(x + 1)
    gradient = [(2*sum(error*x**i)/max(size(x), 1), i=0, 2)]
    call check(lockstep_reducer_begin(reducer, real(size(x), real64)))
    call check(lockstep_reducer_add(reducer, "w", lockstep_view(gradient)))
    call check(lockstep_reducer_finish(reducer))
    call check(lockstep_reducer_mean(reducer, "w", lockstep_view(gradient)))
    w = w - 0.5d0*gradient
  end do
  call lockstep_reducer_free(reducer)
  call lockstep_group_free(group)

  if (rank == 0) print "(3f18.14)", w
  call mpi_finalize(ierror)

contains

  subroutine check(status)
    integer, intent(in) :: status
    if (status == lockstep_ok) return
    write (error_unit, "(a)") lockstep_last_error()
    call mpi_abort(mpi_comm_world, 1, ierror)
  end subroutine

end program
