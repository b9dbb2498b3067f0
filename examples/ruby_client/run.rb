# Runs a command in a Farhand sandbox, with nothing but code generated from the .proto in the wheel.
#
#   protos=$(python -c 'import harness; print(harness.__path__[0])')/proto
#   mkdir generated
#   protoc -I "$protos" --ruby_out=generated --grpc_out=generated \
#     --plugin=protoc-gen-grpc="$(command -v grpc_ruby_plugin)" farhand/v1/sandbox.proto
#   farhand sandbox up --json > sandbox.json
#   ruby -I generated run.rb sandbox.json 'uname -a'

require "json"
require "securerandom"
require "farhand/v1/sandbox_services_pb"

class Sandbox
  Wire = Farhand::V1
  Error = Class.new(StandardError)
  KEPT_BYTES = 1 << 20
  ATTEMPTS = 5

  def initialize(endpoint, token)
    options = { "grpc.enable_http_proxy" => 0, "grpc.initial_reconnect_backoff_ms" => 100 }
    @stub = Wire::SandboxService::Stub.new(endpoint, :this_channel_is_insecure, channel_args: options)
    @metadata = { "authorization" => "Bearer #{token}" }
  end

  # Yields each piece of output as it comes, and returns the CommandResult.
  # The script runs once, however often the connection drops.
  def run(script, &output)
    command = Wire::Command.new(script: script, head_bytes: KEPT_BYTES, tail_bytes: KEPT_BYTES)
    operation = Wire::Operation.new(version: 1, id: SecureRandom.uuid, command: command)
    offsets = Wire::Offsets.new
    result = nil
    attempts = 0
    begin
      follow(operation, offsets, output) { |ended| result = ended }
    rescue GRPC::Unavailable, GRPC::Cancelled
      unless result
        raise if (attempts += 1) == ATTEMPTS

        sleep 0.2 * attempts
        retry
      end
    end
    result&.command or raise Error, "The command gave no result: #{result&.failure&.message.inspect}"
  end

  private

  def follow(operation, offsets, output)
    requests = Queue.new
    order = ->(**kind) { requests << Wire::OperateRequest.new(orders: [Wire::Order.new(**kind)]) }
    requests << Wire::OperateRequest.new(hello: Wire::Hello.new(protocol_versions: [1]))

    @stub.operate(drain(requests), metadata: @metadata) do |response|
      if response.welcome
        # The first boot stays, so that a sandbox that has restarted refuses to run the script again.
        operation.boot_id = response.welcome.boot_id if operation.boot_id.empty?
        order.call(submit: Wire::Submit.new(operation: operation, offsets: offsets))
      end
      response.updates.select { |update| update.id == operation.id }.each do |update|
        update.output.each { |piece| deliver(piece, offsets, output) }
        next if update.result.nil? || requests.closed?

        yield update.result
        order.call(acknowledge: Wire::Acknowledge.new(id: operation.id))
        requests.close
      end
    end
  ensure
    requests.close
  end

  def drain(queue)
    Enumerator.new do |stream|
      while (item = queue.pop)
        stream << item
      end
    end
  end

  def deliver(piece, offsets, output)
    stream = piece.stream == :STREAM_STDERR ? "stderr" : "stdout"
    warn "[#{piece.offset - offsets[stream]} bytes of #{stream} left out]" if piece.offset > offsets[stream]
    offsets[stream] = piece.offset + piece.data.bytesize
    output.call(stream, piece.data)
  end
end

abort "usage: run.rb SANDBOX_JSON SCRIPT" unless ARGV.size == 2
about = JSON.parse(File.read(ARGV[0]))
sandbox = Sandbox.new(about.fetch("endpoint"), File.read(about.fetch("token_file")))
$stdout.sync = true
begin
  result = sandbox.run(ARGV[1].dup.force_encoding("UTF-8")) do |stream, data|
    (stream == "stderr" ? $stderr : $stdout).write(data)
  end
rescue GRPC::BadStatus, Sandbox::Error => e
  warn e.message
  exit 125
end
exit({ exit_code: result.exit_code, signal: 128 + result.signal }.fetch(result.end, 126))
