Description: What cluster.yaml needs - a security group, and roles that reach one bucket.
Parameters:
  Bucket: {Type: String, Description: An existing bucket for runs}
  Vpc: {Type: String, Description: "A VPC with public subnets, such as the default one"}
  SshFrom:
    Type: String
    Description: Your own addresses, such as 203.0.113.7/32
    AllowedPattern: '[0-9.]+/(1[6-9]|2[0-9]|3[0-2])'
Resources:
  Group:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: runner's cluster
      VpcId: {Ref: Vpc}
      SecurityGroupIngress: [{IpProtocol: tcp, FromPort: 22, ToPort: 22, CidrIp: {Ref: SshFrom}}]
  AmongNodes:
    Type: AWS::EC2::SecurityGroupIngress
    Properties: {GroupId: {Ref: Group}, SourceSecurityGroupId: {Ref: Group}, IpProtocol: '-1'}
  Runs:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: '2012-10-17'
        Statement:
          - Effect: Allow
            Action: [s3:ListBucket, s3:GetBucketLocation]
            Resource: {Fn::Sub: 'arn:aws:s3:::${Bucket}'}
          - Effect: Allow
            Action: [s3:GetObject, s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
            Resource: {Fn::Sub: 'arn:aws:s3:::${Bucket}/*'}
  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: '2012-10-17'
        Statement: [{Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: sts:AssumeRole}]
      ManagedPolicyArns: [{Ref: Runs}]
  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: '2012-10-17'
        Statement: [{Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: sts:AssumeRole}]
      ManagedPolicyArns: [{Ref: Runs}]
      Policies:
        - PolicyName: autoscaling
          PolicyDocument:
            Version: '2012-10-17'
            Statement:
              - {Effect: Allow, Action: ['ec2:Describe*', ec2:RunInstances, ec2:CreateTags], Resource: '*'}
              - Effect: Allow
                Action: ec2:TerminateInstances
                Resource: '*'
                Condition: {StringEquals: {ec2:ResourceTag/ray-cluster-name: runner}}
              - {Effect: Allow, Action: ssm:GetParameters, Resource: 'arn:aws:ssm:*::parameter/aws/service/*'}
              - Effect: Allow   # an account's first spot request makes this role
                Action: iam:CreateServiceLinkedRole
                Resource: '*'
                Condition: {StringEquals: {iam:AWSServiceName: spot.amazonaws.com}}
              - {Effect: Allow, Action: iam:PassRole, Resource: {Fn::GetAtt: [WorkerRole, Arn]}}
  Worker:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: runner-worker, Roles: [{Ref: WorkerRole}]}
  Head:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: runner-head, Roles: [{Ref: HeadRole}]}
Outputs:
  SecurityGroup: {Value: {Ref: Group}}
