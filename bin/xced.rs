fn main() -> std::process::ExitCode {
    xce_controller::main()
}
